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

// The options of text.
const (
	Tokenizer  Name = "TextOptions.Model"
	TextColumn Name = "TextOptions.Columns"
	TrainOn    Name = "TextOptions.TrainOn"
	MaxLength  Name = "TextOptions.MaxLength"
	Packing    Name = "TextOptions.Packing"
	EvalSplit  Name = "TextOptions.HoldOut"
)
