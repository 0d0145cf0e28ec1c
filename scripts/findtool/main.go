// Findtool prints the outside program that dscc would use, or fails with the reason that there is none.
// It lets install.sh search exactly as the compiler does.
//
//	findtool llvm | llvm-ptx | ptxas
package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/dscc-dev/dscc/internal/target"
	"github.com/dscc-dev/dscc/internal/toolchain"
)

// The exit statuses of a failure.
const (
	missing  = 1 // installing the tool would help
	unusable = 2 // it would not, as when DSCC_LLC names the wrong file
)

func main() {
	tool, err := find(strings.Join(os.Args[1:], " "))
	if err == nil {
		fmt.Println(tool)
		return
	}
	fmt.Println(err)
	if errors.Is(err, toolchain.ErrNoLLVM) || errors.Is(err, toolchain.ErrNoPtxas) {
		os.Exit(missing)
	}
	os.Exit(unusable)
}

func find(name string) (fmt.Stringer, error) {
	switch name {
	case "llvm":
		return toolchain.Find(target.Host())
	case "llvm-ptx":
		return toolchain.Find(target.Target{Arch: target.PTX, SM: "sm_80"})
	case "ptxas":
		return toolchain.FindPtxas()
	}
	return nil, errors.New("usage: findtool llvm | llvm-ptx | ptxas")
}
