package strategy

// LoRA asks for a new low-rank adapter, in PEFT's terms. Its zero value does not.
type LoRA struct {
	Rank           int
	Alpha          float64
	RankStabilized bool    // the update is scaled by Alpha/√Rank, and not by Alpha/Rank
	Dropout        float64 // of the adapter's input

	// The layers to adapt. With neither, they are all the linear ones but the head.
	Targets []string // each the whole of a module's path, or its last parts
	Pattern string   // a regular expression for the whole path

	Whole []string // modules to train whole, named as Targets are
}
