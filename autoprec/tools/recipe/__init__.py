"""The recipe system behind `autoprec train`.

`loading` turns a YAML file into a `Recipe`, `splits` reads its data, `trainer_builder` makes a trainer of both, and
`runner` trains and saves. This file imports nothing, so that `autoprec --help` stays quick.
"""
