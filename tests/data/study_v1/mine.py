import jaxadapt as ja


def lines(top):
    import gain

    tasks = {2: ja.Box(0, top), 10: [ja.Box(0, 1)]}
    return ja.Family(lambda t, x: gain.GAIN * t[2] * x + t[10][0], tasks, ja.Box(0, 1))
