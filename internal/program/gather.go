package program

// A global loss over several micro-batches needs all their embeddings before the first backward pass. Such a program has
// these calls: Embed for each micro-batch of a step, and then Head once, come before the usual passes.
const (
	Embed     Call = "embed" // run the encoder, and keep only what the head reads; in a pipeline, for all micro-batches
	Head      Call = "head"  // compute the loss of the global batch, and its gradients as far as the embeddings
	EmbedEval Call = "embed_eval"
	HeadEval  Call = "head_eval"
)
