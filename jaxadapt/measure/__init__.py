"""The worst case of one learner."""
