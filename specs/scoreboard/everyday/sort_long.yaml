description: A stable sort of one long row.
include: [sort_rows.yaml]
params: {rows: 1, columns: 4000000}
