package program

import "fmt"

// Length is a program's passes compiled again for shorter sequences. They share its state and its memory.
type Length struct {
	Positions int      `json:"positions"` // the extent of the inputs' second axis
	Tensors   []Tensor `json:"tensors"`   // the inputs, outputs and their gradients, which replace the program's
	Routines  []string `json:"routines"`  // the program's, each of which has a twin that [Length.Twin] names
}

// Twin names this length's own routine, kernel or tensor.
func (l *Length) Twin(name string) string { return fmt.Sprint(name, "_at_", l.Positions) }
