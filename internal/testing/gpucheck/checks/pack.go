package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	goruntime "runtime"
	"slices"

	"github.com/klauspost/compress/zstd"
	"golang.org/x/sync/errgroup"

	"github.com/dscc-dev/dscc/internal/driver"
	"github.com/dscc-dev/dscc/internal/show"
	"github.com/dscc-dev/dscc/internal/store/folder"
	"github.com/dscc-dev/dscc/internal/testing/gpucheck/protocol"
)

//go:embed peer.py
var peerSource []byte

// maxBytes keeps gpu-check quick to copy to a rented machine.
const maxBytes = 32 << 20

// part is a file or a folder of the archive. Checks may share one.
type part struct {
	path  string
	write func(ctx context.Context, path string) error
}

// folderPart is a compiled folder without its LLVM IR, which nothing runs.
func folderPart(target, name string, compile func() (*driver.Program, error)) part {
	return part{filepath.Join(target, name), func(ctx context.Context, dir string) error {
		p, err := compile()
		if err == nil {
			err = p.WriteFolder(ctx, dir, func() error { return nil })
		}
		if err != nil {
			return err
		}
		m, err := folder.Open(dir)
		if err != nil {
			return err
		}
		for name := range m.Files {
			if filepath.Ext(name) == ".ll" {
				err = errors.Join(err, os.Remove(filepath.Join(dir, name)))
				delete(m.Files, name)
			}
		}
		return errors.Join(err, folder.Format.Write(dir, m))
	}}
}

// copied is a file, under a path in the archive.
func copied(source, path string) part {
	return part{path, func(_ context.Context, path string) error {
		content, err := os.ReadFile(source)
		if err != nil {
			return err
		}
		return os.WriteFile(path, content, 0o777)
	}}
}

// suites gives the checks whose names match, for a card of each target, and the parts that they need. After its own
// target's checks, a card runs those of the older ones.
func (s *suite) suites(targets []string, wanted *regexp.Regexp) (suites []protocol.Suite, parts map[string]part) {
	parts = map[string]part{}
	for i, own := range targets {
		var checks []protocol.Check
		for _, target := range targets[i:] {
			for _, c := range (&suite{target: target, tiny: s.tiny}).checks() {
				if !c.Peer {
					c.Args = []string{"-check", c.Name, "-target", target, fmt.Sprint("-tiny=", s.tiny), fmt.Sprint("-older=", target != own)}
				}
				if target != own {
					c.Name = target + "/" + c.Name
				}
				if !wanted.MatchString(c.Name) || target != own && c.ownOnly {
					continue
				}
				checks = append(checks, c.Check)
				for _, p := range c.parts {
					parts[p.path] = p
				}
			}
		}
		suites = append(suites, protocol.Suite{Target: own, Checks: checks})
	}
	return suites, parts
}

// pack compiles the checks for some targets, and appends them and the worker in a folder to the gpu-check there.
func (s *suite) pack(ctx context.Context, out string, targets []string, pattern string) error {
	wanted, err := regexp.Compile(pattern)
	if err != nil {
		return fmt.Errorf("-run: %w", err)
	}
	known := slices.DeleteFunc(slices.Clone(allTargets), func(t string) bool { return !slices.Contains(targets, t) })
	if len(known) != len(targets) {
		return fmt.Errorf("-targets must name some of %v", allTargets)
	}
	dir, err := os.MkdirTemp("", "gpu-check")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	binary, worker := filepath.Join(out, "gpu-check"), filepath.Join(out, protocol.WorkerFile)
	suites, parts := s.suites(known, wanted)
	parts[protocol.WorkerFile] = copied(worker, protocol.WorkerFile)
	writers, ctx := errgroup.WithContext(ctx)
	writers.SetLimit(goruntime.GOMAXPROCS(0))
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		writers.Go(func() error {
			if ctx.Err() != nil {
				return nil
			}
			log.Print("packing ", name)
			path := filepath.Join(dir, name)
			err := os.MkdirAll(filepath.Dir(path), 0o777)
			if err == nil {
				err = parts[name].write(ctx, path)
			}
			if err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
			return nil
		})
	}
	err = errors.Join(writers.Wait(), writeJSON(filepath.Join(dir, protocol.ListFile), suites), os.WriteFile(filepath.Join(dir, protocol.PeerFile), peerSource, 0o666))
	if err != nil {
		return err
	}
	level := zstd.SpeedBestCompression
	if s.tiny {
		level = zstd.SpeedFastest
	}
	if err := errors.Join(protocol.Append(binary, dir, level), os.Remove(worker)); err != nil {
		return err
	}
	info, err := os.Stat(binary)
	if err != nil {
		return err
	} else if info.Size() > maxBytes {
		return fmt.Errorf("%s has %s, and the limit is %s", binary, show.Bytes(int(info.Size())), show.Bytes(maxBytes))
	}
	fmt.Printf("%s has %s. Copy it to a machine with a GPU, and run it there.\n", binary, show.Bytes(int(info.Size())))
	return nil
}
