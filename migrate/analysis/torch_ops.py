"""What torch's functions and tensor methods do to dtypes, by name."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LOWERED = _names(
    """matmul mm bmm mv addmm addmv addr addbmm baddbmm einsum linear tensordot chain_matmul
    multi_dot conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_tbc
    prelu scaled_dot_product_attention"""
)
"""Autocast runs these in half precision."""

LOSSES = _names(
    """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
    ctc_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss
    poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss"""
)

WIDENED_ON_CUDA = _names(
    """acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow sum
    cumsum cumprod prod norm dist renorm softmax softmin log_softmax softplus layer_norm
    group_norm normalize cosine_similarity interpolate logsumexp cdist pdist"""
)
"""CUDA autocast runs these in fp32; the CPU's leaves most of them alone."""

NEED_FP32 = LOSSES | WIDENED_ON_CUDA | _names("std var gelu grid_sample upsample")
"""Apex ran these in fp32 everywhere."""

SHAPING = _names(
    """view view_as reshape squeeze unsqueeze permute transpose t flatten contiguous detach clone
    expand expand_as repeat narrow select index_select gather masked_select flip cat stack
    chunk split unbind cuda to data T squeeze_ unsqueeze_ detach_ roll where values items get pop"""
)
"""The result has the dtype of the operand, whatever that is."""

FLOATING = (
    NEED_FP32
    | LOWERED
    | _names(
        """sigmoid tanh relu leaky_relu sqrt mean logsigmoid dropout avg_pool2d adaptive_avg_pool2d
    max_pool2d batch_norm sin cos"""
    )
    - _names("sum cumsum cumprod prod pow")
)
"""These take and give floating tensors."""

RANKING = _names("max min topk sort kthvalue median mode")
"""Given a dimension these return values and indices."""

NOT_HALF = _names(
    """float double long int short byte bool item tolist numpy argmax argmin argsort nonzero size
    dim numel shape ndim eq ne gt ge lt le any all isnan isinf isfinite arange randperm randint
    multinomial device dtype indices type_as type keys LongTensor zeros ones len"""
)

MODULE_METHODS = _names(
    """parameters named_parameters buffers named_buffers modules named_modules children
    named_children state_dict load_state_dict train eval to cuda cpu half float double type apply
    zero_grad requires_grad_ register_buffer register_parameter add_module no_sync share_memory
    register_forward_hook register_forward_pre_hook register_backward_hook backward step
    save_pretrained from_pretrained resize_token_embeddings tie_weights append items values keys
    get update join format split"""
)
"""Calling these on a model runs no forward pass."""

NO_WEIGHTS = _names(
    """Softmax LogSoftmax Sigmoid Tanh ReLU Upsample Identity Dropout CosineSimilarity
    PairwiseDistance AvgPool2d MaxPool2d AdaptiveAvgPool2d ZeroPad2d Parameter"""
)
"""Layers of torch.nn that are no network on their own."""

RETURNS_TUPLE = _names("LSTM GRU RNN LSTMCell MultiheadAttention AdaptiveLogSoftmaxWithLoss")
