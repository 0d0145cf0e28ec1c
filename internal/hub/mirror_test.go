package hub

import (
	"crypto/sha1"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

func TestMirrorsThatServeOnlyTheBranch(t *testing.T) {
	for name, mirror := range map[string]struct {
		commit    string
		etag      func(content string) string
		noHead    bool
		unchecked bool
	}{
		"no headers":        {etag: func(string) string { return "" }, unchecked: true},
		"only GET":          {etag: func(string) string { return "" }, noHead: true, unchecked: true},
		"a tag like a path": {commit: first, etag: func(content string) string { return "../../../" + content }, unchecked: true},
		"bare SHA-1":        {commit: first, etag: func(content string) string { return fmt.Sprintf("%x", sha1.Sum([]byte(content))) }},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHub(t)
			h.files["generation_config.json"] = "{}"
			h.intercept = func(w http.ResponseWriter, r *http.Request) bool {
				switch content, ok := h.files[strings.TrimPrefix(r.URL.Path, "/owner/model/resolve/main/")]; {
				case mirror.noHead && r.Method == http.MethodHead:
					w.WriteHeader(http.StatusNotImplemented)
				case !ok:
					http.NotFound(w, r)
				default:
					w.Header().Set("X-Repo-Commit", mirror.commit)
					w.Header().Set("Etag", mirror.etag(content))
					http.ServeContent(w, r, "", time.Time{}, strings.NewReader(content))
				}
				return true
			}
			warned := false
			o := Options{Warn: func(string) { warned = true }}
			dir := h.wantFiles(model, o, append(smallFiles, "generation_config.json", weightsFile)...)
			if link, _ := os.Readlink(filepath.Join(dir, weightsFile)); warned != mirror.unchecked || filepath.Dir(link) != "../../blobs" {
				t.Errorf("warned is %v, and the weights are in %s", warned, link)
			}
			h.change(func() {
				h.files[weightsFile] = "newer weights"
				delete(h.files, "generation_config.json")
			})
			h.wantModel(o)
			h.wantModel(Options{Progress: func(file string, _, _ int64) { t.Errorf("downloaded %s again", file) }})
			h.offline = true
			h.wantModel(o)
		})
	}
}
