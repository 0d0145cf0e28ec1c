package passes

// partitionModel turns @model into one rank's part of it.
func partitionModel(*compilation) {}
