package option

// The options of a data file.
const (
	DataFormat   Name = "Options.Format"
	Input        Name = "Options.Names"
	Label        Name = "Options.Labels"
	Header       Name = "Options.Header"
	Columns      Name = "Options.Columns"
	ColumnOrder  Name = "Options.ColumnOrder"
	IgnoreColumn Name = "Options.Ignore"
	IgnoreRow    Name = "Options.IgnoreRows"
	Classes      Name = "Options.Classes"
	Decimal      Name = "Options.Decimal"
)
