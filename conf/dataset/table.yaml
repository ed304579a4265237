# Your own CSV, TSV, Excel or Parquet file. Only path and target are needed.
_target_: table
path: null
target: null
positive: null
drop: null
client_column: null
group_column: null
encoding: null
sheet: null
bounds: null
categories: null
delimiter: null
header_row: null
decimal: null
date_order: null
