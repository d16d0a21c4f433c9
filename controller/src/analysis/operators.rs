//! Recognises PyTorch's operators by the native functions that run them.
//!
//! Every call of an operator passes through `at::_ops::NAME_OVERLOAD::call`, and every step of the backward pass
//! through the `apply` of its node. PyTorch's own profiler calls them `aten::NAME` and `NAMEBackward0`.

/// The overloads whose names are in lower case, and so look like a part of the operator's name. A rare one that
/// is not listed stays in the name.
const LOWER_CASE_OVERLOADS: [&str; 22] = [
    "_out",
    "_grad_input",
    "_int",
    "_float",
    "_dim",
    "_dims",
    "_vec",
    "_dtype",
    "_dtype_layout",
    "_device",
    "_other",
    "_self",
    "_output",
    "_generator",
    "_padding",
    "_correction",
    "_memory_format",
    "_src",
    "_value",
    "_source",
    "_using_ints",
    "_sizes",
];

/// The names of operators that end in this way have no overload there, although it looks so.
const NAME_ENDINGS: [&str; 10] = [
    "_along_dim",
    "_batch_dim",
    "_except_dim",
    "dense_dim",
    "sparse_dim",
    "unique_dim",
    "_with_dims",
    "get_device",
    "_grid_generator",
    "_with_sizes",
];

/// Returns the public name of the operator that a demangled function runs, if it runs one.
pub fn public_name(function: &str) -> Option<String> {
    let path = function.split('(').next()?;
    if let Some(rest) = path.strip_prefix("at::_ops::") {
        let operator = rest.strip_suffix("::call").or_else(|| rest.strip_suffix("::redispatch"))?;
        return Some(format!("aten::{}", without_overload(operator)));
    }
    let node = path.strip_prefix("torch::autograd::")?.strip_suffix("::apply")?;
    match node.strip_prefix("generated::") {
        Some(generated) => Some(generated.into()),
        None => (node == "AccumulateGrad").then(|| node.into()),
    }
}

/// Turns `add__Tensor` into `add_`, and `sum_dim_IntList` into `sum`.
fn without_overload(operator: &str) -> &str {
    let is_before_capital =
        |index: &usize| operator[index + 1..].starts_with(|first: char| first.is_ascii_uppercase());
    let end = operator.match_indices('_').map(|(index, _)| index).find(is_before_capital);
    let mut name = &operator[..end.unwrap_or(operator.len())];
    while !NAME_ENDINGS.iter().any(|ending| name.ends_with(ending))
        && let Some(stem) = LOWER_CASE_OVERLOADS.iter().find_map(|overload| name.strip_suffix(overload))
    {
        name = stem;
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_operator_has_the_name_that_pytorch_gives_it() {
        for (function, expected) in [
            ("at::_ops::mm::call(at::Tensor const&, at::Tensor const&)", Some("aten::mm")),
            ("at::_ops::add__Tensor::redispatch(c10::DispatchKeySet, at::Tensor&)", Some("aten::add_")),
            ("at::_ops::sum_dim_IntList::call()", Some("aten::sum")),
            ("at::_ops::softmax_int::call()", Some("aten::softmax")),
            ("at::_ops::_softmax_backward_data::call()", Some("aten::_softmax_backward_data")),
            ("at::_ops::take_along_dim_out::call()", Some("aten::take_along_dim")),
            (
                "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)",
                Some("MmBackward0"),
            ),
            ("torch::autograd::PyNode::apply(std::vector<at::Tensor>&&)", None),
            ("at::native::mm_out_cpu(at::Tensor const&)", None),
        ] {
            assert_eq!(public_name(function).as_deref(), expected, "{function}");
        }
    }
}
