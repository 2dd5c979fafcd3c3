import jaxadapt as ja

half = ja.InContext([], lambda context, x: 0.5)
