package main

import (
	"archive/zip"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"

	"github.com/dscc-dev/dscc"
	"github.com/dscc-dev/dscc/internal/atomicfile"
	"github.com/dscc-dev/dscc/internal/show"
)

//go:embed peer.py
var peerSource []byte

// maxFolderBytes keeps the folder quick to copy to a rented machine.
const maxFolderBytes = 50e6

// pack compiles every check for some targets, into a folder that has this program already.
func (s *suite) pack(ctx context.Context, folder string, targets []string) error {
	var err error
	save := func(name string, compile func(target string) (*dscc.Program, error), targets ...string) {
		for _, target := range targets {
			if err == nil {
				log.Printf("compiling %s for %s", name, target)
				err = s.save(ctx, name, target, compile)
			}
		}
	}
	for _, f := range s.families() {
		save(f.name, f.compile, append(targets, cpuTarget())...)
	}
	for _, b := range s.benchmarks() {
		save(b.name, b.compile, targets...)
	}
	for _, name := range s.cases() {
		r, unreadable := readRecording(".", name)
		if unreadable != nil {
			return unreadable
		}
		save(name, r.compile, targets...)
		err = errors.Join(err, s.copy(r.ownPath(caseFile)), s.copy(r.path(caseFile)), s.copy(r.path(finalFile)), s.copy(r.path(r.Data)))
	}
	if s.tiny {
		err = errors.Join(err, os.WriteFile(filepath.Join(s.dir, tinyMarker), nil, 0o666))
	}
	if err != nil {
		return err
	}
	return s.write(folder)
}

func (s *suite) save(ctx context.Context, name, target string, compile func(target string) (*dscc.Program, error)) error {
	p, err := compile(target)
	if err == nil {
		err = os.MkdirAll(filepath.Join(s.dir, target), 0o777)
	}
	if err != nil {
		return err
	}
	return p.Save(ctx, filepath.Join(s.dir, target, name))
}

// copy puts one of the repository's files in the archive, under the same path.
func (s *suite) copy(path string) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	path = filepath.Join(s.dir, path)
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, content, 0o666))
}

func (s *suite) write(folder string) error {
	err := errors.Join(os.WriteFile(filepath.Join(folder, peerFile), peerSource, 0o666),
		atomicfile.Write(filepath.Join(folder, archiveFile), func(file io.Writer) error {
			archive := zip.NewWriter(file)
			return errors.Join(archive.AddFS(os.DirFS(s.dir)), archive.Close())
		}))
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(folder)
	if err != nil {
		return err
	}
	size := 0
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			return err
		}
		size += int(info.Size())
	}
	if size > maxFolderBytes {
		return fmt.Errorf("%s has %s, and the limit is %s", folder, show.Bytes(size), show.Bytes(maxFolderBytes))
	}
	fmt.Printf("%s has %s. Copy it to a machine with a GPU, and run gpu-check in it.\n", folder, show.Bytes(size))
	return nil
}
