package hub

import (
	"cmp"
	"context"
	"crypto/sha1"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/dscc-dev/dscc/internal/badinput"
)

// attempts is how many times in a row a request may fail. The wait doubles after each.
const attempts = 5

// A client asks the hub about one repository. It uses only the addresses of files, which every mirror serves.
type client struct {
	settings
	ref      ref
	attempts int
	known    map[string]remoteFile // by commit and name

	method   string // that asks about a file: HEAD, or GET if the server has no other
	unpinned bool   // the server knows the revision only by its name, so that its files may change
}

func newClient(s settings, r ref) *client {
	return &client{settings: s, ref: r, attempts: attempts, known: map[string]remoteFile{}, method: http.MethodHead}
}

type remoteFile struct {
	commit, name string
	hash         string // SHA-256 for a large file, and otherwise git's SHA-1
	size         int64  // or -1
	unhashed     bool   // the server gave no hash, and hash only tells this version of the file from others
}

// missingFile is the error for a file that a revision does not have. The hub says which commit that is.
type missingFile struct{ commit string }

func (missingFile) Error() string { return "the hub has no such file" }

// A transient failure is worth another attempt.
type transient struct {
	error
	retryAfter time.Duration
}

// resolve returns the commit that the revision names.
func (c *client) resolve(ctx context.Context) (string, error) {
	for _, name := range []string{configFile, adapterConfig} {
		file, err := c.describe(ctx, c.ref.revision, name)
		switch {
		case errors.As(err, new(missingFile)):
			continue
		case err != nil:
			return "", err
		case commitHash.MatchString(c.ref.revision):
			return c.ref.revision, nil
		case file.commit == "":
			c.unpinned = true
			return standIn(c.endpoint.String(), c.ref.revision), nil
		}
		if _, err = c.stat(ctx, file.commit, name); errors.As(err, new(missingFile)) || errors.Is(err, badinput.Err) {
			c.unpinned, err = true, nil
		}
		return file.commit, err
	}
	return "", badinput.Errorf("%s has no %s or %s. Check the name, which must be of a model or an adapter in transformers' format", c.ref, configFile, adapterConfig)
}

// standIn makes a name for the cache, where a plain file server gives no commit or hash.
func standIn(facts ...string) string {
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "%q", facts)))
}

// revisionOf is what the server calls a commit.
func (c *client) revisionOf(commit string) string {
	if c.unpinned {
		return c.ref.revision
	}
	return commit
}

// stat describes a file of the commit that resolve gave.
func (c *client) stat(ctx context.Context, commit, name string) (remoteFile, error) {
	if file, ok := c.known[commit+"/"+name]; ok {
		return file, nil
	}
	file, err := c.describe(ctx, c.revisionOf(commit), name)
	if err != nil {
		return file, err
	} else if file.commit = cmp.Or(file.commit, commit); file.commit != commit {
		return file, fmt.Errorf("%s gave %s of another commit of %s. Run again, and if that fails, check HF_ENDPOINT", c.endpoint.Host, name, c.ref)
	}
	c.known[commit+"/"+name] = file
	return file, nil
}

// describe asks about a file. Its commit is "" if the server does not say.
func (c *client) describe(ctx context.Context, revision, name string) (remoteFile, error) {
	var response *http.Response
	err := c.retry(ctx, name, func() (_ bool, err error) {
		ctx, cancel := context.WithTimeoutCause(ctx, c.statTimeout, silence(c.statTimeout))
		defer cancel()
		if response, err = c.request(ctx, c.method, revision, name, 0); errors.Is(err, errNoHead) {
			c.method = http.MethodGet
			response, err = c.request(ctx, c.method, revision, name, 0)
		}
		if err == nil {
			response.Body.Close()
		}
		return false, err
	})
	if err != nil {
		return remoteFile{}, err
	}
	etag := cmp.Or(firstHeader(response, "X-Linked-Etag"), firstHeader(response, "Etag"))
	file := remoteFile{commit: firstHeader(response, "X-Repo-Commit"), name: name, hash: strings.Trim(strings.TrimPrefix(etag, "W/"), `"`), size: -1}
	if size, err := strconv.ParseInt(firstHeader(response, "X-Linked-Size"), 10, 64); err == nil {
		file.size = size
	} else if response.StatusCode == http.StatusOK {
		file.size = response.ContentLength
	}
	// Both become names in the cache.
	if file.unhashed = !blobHash.MatchString(file.hash); file.unhashed {
		file.hash = standIn(c.endpoint.String(), revision, name, etag, response.Header.Get("Last-Modified"), fmt.Sprint(file.size))
	}
	isPage := file.commit == "" && file.unhashed && strings.HasPrefix(response.Header.Get("Content-Type"), "text/html") // such as a proxy's, to log in
	if isPage || file.commit != "" && !commitHash.MatchString(file.commit) {
		return remoteFile{}, fmt.Errorf("%s did not answer for %s in %s as a hub does. Check HF_ENDPOINT, and any proxy", c.endpoint.Host, name, c.ref)
	}
	return file, nil
}

var errNoHead = errors.New("the server does not answer HEAD")

// firstHeader looks through the redirects that led to a response too, since the hub describes a file before it hands over to storage.
func firstHeader(response *http.Response, key string) (value string) {
	for ; response != nil; response = response.Request.Response {
		value = cmp.Or(response.Header.Get(key), value)
	}
	return value
}

func silence(d time.Duration) error { return fmt.Errorf("it was silent for %v", d) }

// retry repeats an attempt while it fails for a passing reason. One that made progress is not counted.
func (c *client) retry(ctx context.Context, name string, attempt func() (progressed bool, err error)) error {
	for failures := 0; ; failures++ {
		progressed, err := attempt()
		failure, ok := errors.AsType[transient](err)
		if !ok {
			return err
		}
		if progressed {
			failures = 0
		}
		if failures+1 >= c.attempts && ctx.Err() == nil {
			reason := failure.Error()
			if c.token != "" { // The text may quote a server, which may quote the request.
				reason = strings.ReplaceAll(reason, c.token, "TOKEN")
			}
			return fmt.Errorf("cannot get %s of %s from %s: %s. Check the network, and run again to carry on", name, c.ref, c.endpoint.Host, reason)
		}
		if err := sleep(ctx, max(c.firstRetry<<failures, min(failure.retryAfter, time.Minute))); err != nil {
			return err
		}
	}
}

// request asks for a file from an offset on. It turns every refusal into an error.
func (c *client) request(ctx context.Context, method, revision, name string, offset int64) (*http.Response, error) {
	address := fmt.Sprintf("%s/%s/resolve/%s/%s", c.endpoint, c.ref.repository, url.PathEscape(revision), (&url.URL{Path: name}).EscapedPath())
	request, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return nil, withoutAddress(err)
	}
	request.Header.Set("User-Agent", "dscc")
	request.Header.Set("Accept-Encoding", "identity") // Sizes and ranges must be the file's own.
	if offset > 0 {
		request.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	response, err := (&http.Client{CheckRedirect: c.redirect}).Do(request)
	if err != nil {
		return nil, transient{error: cmp.Or(context.Cause(ctx), withoutAddress(err))}
	}
	if response.StatusCode >= 400 && response.StatusCode != http.StatusRequestedRangeNotSatisfiable {
		response.Body.Close()
		return nil, c.refusal(response)
	}
	return response, nil
}

// withoutAddress keeps out of messages the signature that the address of a stored file has.
func withoutAddress(err error) error {
	if e, ok := errors.AsType[*url.Error](err); ok {
		return e.Err
	}
	return err
}

// redirect takes the token off a request that leaves the hub. Package http would leave it on for a subdomain or another port.
func (c *client) redirect(next *http.Request, via []*http.Request) error {
	if len(via) >= 10 {
		return errors.New("it redirects for ever")
	}
	if !c.isHub(next.URL) && next.Method == http.MethodHead && next.Response.Header.Get("X-Linked-Etag") != "" {
		return http.ErrUseLastResponse
	}
	if !c.isHub(next.URL) || via[len(via)-1].Header.Get("Authorization") == "" {
		next.Header.Del("Authorization")
	}
	return nil
}

func (c *client) isHub(u *url.URL) bool {
	return u.Scheme == c.endpoint.Scheme && strings.EqualFold(u.Host, c.endpoint.Host)
}

// refusal explains a status. It never quotes the server, which may quote the request.
func (c *client) refusal(response *http.Response) error {
	status, code := response.StatusCode, response.Header.Get("X-Error-Code")
	answer := fmt.Sprintf("it answers %d %s", status, http.StatusText(status))
	access := "set HF_TOKEN to a token that may read it"
	if c.token != "" {
		access = "check that the token in HF_TOKEN, or from `hf auth login`, is valid and may read it"
	}
	denied := status == http.StatusUnauthorized || status == http.StatusForbidden
	switch {
	case code == "GatedRepo":
		return badinput.Errorf("%s is gated. Accept its terms at %s://%s/%s, and %s", c.ref, c.endpoint.Scheme, c.endpoint.Host, c.ref.repository, access)
	case code == "RevisionNotFound":
		return badinput.Errorf("%s%s has no branch, tag or commit %q. Check what follows the @", scheme, c.ref.repository, c.ref.revision)
	case code == "RepoNotFound", denied && c.isHub(response.Request.URL):
		return badinput.Errorf("%s is not on %s, or is private (%s). Check the name, or %s", c.ref, c.endpoint.Host, answer, access)
	case response.Request.Method == http.MethodHead && (status == http.StatusMethodNotAllowed || status == http.StatusNotImplemented):
		return errNoHead
	case status == http.StatusNotFound:
		return missingFile{response.Header.Get("X-Repo-Commit")}
	case status >= 500, denied, status == http.StatusTooManyRequests, status == http.StatusRequestTimeout: // Storage denies a signature that has expired.
		wait, _ := strconv.ParseInt(response.Header.Get("Retry-After"), 10, 32)
		return transient{errors.New(answer), time.Duration(wait) * time.Second}
	}
	return fmt.Errorf("cannot get %s from %s: %s. Check the name, and HF_ENDPOINT", c.ref, c.endpoint.Host, answer)
}
