description: The running sum down each column.
include: [scan_rows.yaml]
params: {axis: 0}
