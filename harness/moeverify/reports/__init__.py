"""A run as people and tools read it. Nothing here imports torch.

`files.write_reports` is the way in. It makes one `report` and gives it to each form: `html` with its templates in
`page`, `markdown`, `junit` and `csv_files`. `terminal` prints the end of a run. The forms share their content, which
the other modules give as `figures`, and all pass users' words through `text`.
"""
