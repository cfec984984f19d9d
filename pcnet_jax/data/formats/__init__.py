"""Dataset formats. Each format's module has its reader and, if the format can be exported, its writer.

A reader takes a path and `ReadOptions`. It returns a `Dataset`, or None if the path is not in its format.
`pcnet_jax.data.loading` tries the readers in turn.
"""
