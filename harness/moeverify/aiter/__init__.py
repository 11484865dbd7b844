"""aiter's CSV tables of shapes and tuned kernels, read without torch.

`reading` turns a file as people save it into rows of text, and `rows` gives those their types, with the help of
`columns`, `numerals` and `shifts`. From the rows, `shapes` makes the cases of `--shapes`. `findings`, `launches` and
`contents` are what `moeverify configs` prints. The adapters for aiter's kernels are in `moeverify_kernels`.
"""
