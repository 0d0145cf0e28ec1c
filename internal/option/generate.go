package option

// The options of generation.
const (
	MaxNewTokens Name = "Settings.MaxNewTokens"
)
