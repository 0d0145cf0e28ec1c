package toolchain

import (
	"os"
	"path/filepath"
)

// Notes is texts that are kept in the cache beside compiled code, and trimmed with it. Any number of processes may share them.
type Notes struct{ cache *cache }

// OpenNotes fails where there is nowhere to keep them.
func OpenNotes() (*Notes, error) {
	c, err := openCache()
	if err != nil {
		return nil, err
	}
	c.trim()
	return &Notes{c}, nil
}

// Path is the file of a key's note.
func (n *Notes) Path(key ...string) string { return filepath.Join(n.cache.dir, keyOf(key...)+".txt") }

// Read returns a key's note, if it has one.
func (n *Notes) Read(key ...string) (text string, found bool) {
	content, err := os.ReadFile(n.Path(key...))
	if err == nil {
		touch(n.Path(key...))
	}
	return string(content), err == nil
}

// Write replaces a key's note in one step.
func (n *Notes) Write(text string, key ...string) error {
	return n.cache.write(n.Path(key...), []byte(text))
}
