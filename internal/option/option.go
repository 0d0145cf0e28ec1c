// Package option names the user's options in messages. A Go program sets them as fields and a person at a
// terminal as flags, so a library names the option and leaves its spelling to the program that the user runs.
package option

// Name is an option, as a Go program spells it.
type Name string

var spellings map[Name]string

// Spell makes messages use other spellings, such as a command's flags. Call it once, before anything runs.
func Spell(table map[Name]string) { spellings = table }

func (n Name) String() string {
	if spelling, ok := spellings[n]; ok {
		return spelling
	}
	return string(n)
}

// Taking is n with a placeholder for its value, such as FILE, which only a command's spelling shows.
func (n Name) Taking(placeholder string) string {
	if _, ok := spellings[n]; ok {
		return n.String() + " " + placeholder
	}
	return n.String()
}
