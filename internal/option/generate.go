package option

// The options of generation.
const (
	MaxNewTokens Name = "a limit on new tokens of"
)
