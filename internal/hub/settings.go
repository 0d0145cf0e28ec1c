package hub

import (
	"cmp"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// settings come from the variables that huggingface_hub reads.
type settings struct {
	cache    string
	endpoint *url.URL
	token    string
	offline  bool

	// How long the hub may be silent when asked about a file, and when sending one.
	statTimeout, downloadTimeout time.Duration
	firstRetry                   time.Duration
}

func settingsFromEnvironment() (settings, error) {
	home := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface"))
	s := settings{
		offline:         isTrue(cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE"))),
		statTimeout:     seconds("HF_HUB_ETAG_TIMEOUT", 10),
		downloadTimeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
		firstRetry:      500 * time.Millisecond,
	}
	var err error
	if s.cache, err = expand(cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub"))); err != nil {
		return s, badinput.Errorf("there is no folder for downloads: %w. Set HF_HOME to one", err)
	}
	s.endpoint, err = url.Parse(strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/"))
	if err != nil || s.endpoint.Host == "" || s.endpoint.Scheme != "https" && s.endpoint.Scheme != "http" {
		return s, badinput.Errorf("HF_ENDPOINT is not the address of a hub. Write it as https://HOST, or unset it")
	}
	if !isTrue(os.Getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
		s.token = cmp.Or(strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))), savedToken(home))
	}
	return s, nil
}

// savedToken returns the token that `hf auth login` left, if there is one.
func savedToken(home string) string {
	path, err := expand(cmp.Or(os.Getenv("HF_TOKEN_PATH"), filepath.Join(home, "token")))
	if err != nil {
		return ""
	}
	data, _ := os.ReadFile(path)
	return strings.TrimSpace(strings.TrimPrefix(string(data), "\ufeff"))
}

// expand does to a path what a shell would have, had it not been set in a Dockerfile or between quotes.
func expand(path string) (string, error) {
	if path == "~" || strings.HasPrefix(path, "~/") {
		home, err := os.UserHomeDir()
		if err != nil {
			return "", err
		}
		path = home + path[1:]
	}
	return filepath.Abs(os.Expand(path, func(name string) string { return cmp.Or(os.Getenv(name), "$"+name) }))
}

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(value))
}

func seconds(variable string, otherwise int64) time.Duration {
	n, err := strconv.ParseInt(os.Getenv(variable), 10, 32)
	if err != nil || n <= 0 {
		n = otherwise
	}
	return time.Duration(n) * time.Second
}
