package hub

import (
	"io/fs"
	"regexp"
	"strings"
	"unicode"

	"github.com/dscc-dev/dscc/internal/badinput"
)

const scheme = "hf://"

// IsRef reports whether a model's name is one for Fetch, and not a path.
func IsRef(s string) bool { return strings.HasPrefix(s, scheme) }

// A ref is a repository and a branch, tag or commit of it. The oldest repositories, such as gpt2, need no owner.
type ref struct{ text, repository, revision string }

func (r ref) String() string { return r.text }

var (
	repositoryName = regexp.MustCompile(`^(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}$`)
	commitHash     = regexp.MustCompile(`^[0-9a-f]{40}$`)
	blobHash       = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`)
)

func parseRef(text string) (ref, error) {
	repository, revision, pinned := strings.Cut(strings.TrimPrefix(text, scheme), "@")
	repository = strings.TrimSuffix(repository, "/")
	if !pinned {
		revision = "main"
	}
	// The cache writes a slash as two dashes, so a name with those could pass for another.
	if !IsRef(text) || !repositoryName.MatchString(repository) || strings.Contains(repository, "--") || !isInside(revision) {
		return ref{}, badinput.Errorf("%q does not name a model on the hub. Write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION for a branch, tag or commit", text)
	}
	return ref{text, repository, revision}, nil
}

// isInside reports whether a name is fit to join to a folder of the cache, and stays below it.
func isInside(name string) bool {
	return fs.ValidPath(name) && name != "." && !strings.ContainsFunc(name, unicode.IsControl)
}
