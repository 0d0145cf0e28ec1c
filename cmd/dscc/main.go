// Command dscc compiles and runs distributed training. docs/cli.md is its manual.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/dscc-dev/dscc/internal/badinput"
	"github.com/dscc-dev/dscc/internal/launch"
	"github.com/dscc-dev/dscc/internal/tune"
	"github.com/dscc-dev/dscc/runtime/progress"
)

// The exit statuses.
const (
	exitOK       = 0
	exitFailed   = 1
	exitBadInput = 2
)

func main() {
	tune.Serve()
	os.Exit(run(context.Background(), os.Args[1:], os.Stdout, os.Stderr))
}

// console is where a command writes: results to out, and everything else to the display.
type console struct {
	out     io.Writer
	display *progress.Display
}

func (c console) say(format string, args ...any) {
	c.display.Print("dscc: " + fmt.Sprintf(format, args...))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	aloud := console{stdout, progress.New(stderr)}
	c := aloud
	if launch.Rank() != 0 {
		c = console{io.Discard, progress.New(io.Discard)}
	}
	understood := false
	root := &cobra.Command{
		Use:           "dscc",
		Short:         "dscc compiles a whole training step ahead of time, and runs it across ranks",
		Version:       version(),
		SilenceErrors: true,
		SilenceUsage:  true,
		PersistentPreRunE: func(command *cobra.Command, args []string) error {
			understood = true
			return c.download(command, args)
		},
	}
	root.AddCommand(commands(c, aloud)...)
	completeFlags(root)
	root.SetArgs(args)
	root.SetOut(c.out)
	root.SetErr(stderr)

	err := launch.Session(func() error {
		command, err := root.ExecuteContextC(ctx)
		if c.display.Finish(); err != nil && !understood {
			return badinput.Errorf("%w\nSee '%s --help'.", err, command.CommandPath())
		}
		return err
	}, func(err error) { aloud.say("%v", err) })
	switch {
	case err == nil:
		return exitOK
	case errors.Is(err, badinput.Err):
		return exitBadInput
	}
	return exitFailed
}

// commands takes a console that only rank 0 is heard on, and one for every rank.
func commands(c, aloud console) []*cobra.Command {
	return []*cobra.Command{
		trainCommand(c), evalCommand(c), predictCommand(c), tokenizeCommand(c), generateCommand(c), exportCommand(c), compileCommand(c), planCommand(c),
		doctorCommand(aloud), verifyCommand(c), versionCommand(c),
	}
}

// oneModel checks a command's arguments, and that it has the flags that it cannot do without.
func oneModel(required ...string) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("%s takes one MODEL (hf://OWNER/NAME, a Hugging Face folder, an ONNX file, IR text or a compiled folder), and was given %d", command.Name(), len(args))
		}
		for _, name := range required {
			if flag := command.Flag(name); flag.Value.String() == "" {
				return fmt.Errorf("%s needs --%s", command.Name(), name)
			}
		}
		return nil
	}
}

var errInterrupted = errors.New("interrupted")

// interruptible returns a context that SIGINT, SIGTERM and SIGHUP cancel, unless absorb takes the signal.
func interruptible(ctx context.Context, absorb func() bool) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	go func() {
		defer signal.Stop(signals) // from here on, a signal kills the process
		for absorbed := false; ctx.Err() == nil; {
			select {
			case s := <-signals:
				// A terminal that closes may send several hang-ups, and nobody is there who wants to stop sooner.
				if absorbed = absorb != nil && absorb() || absorbed && s == syscall.SIGHUP; !absorbed {
					cancel(errInterrupted)
				}
			case <-ctx.Done():
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}
