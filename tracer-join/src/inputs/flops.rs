//! Counts floating-point operations: two a multiply-add.

use tracer_store::event::Input;

/// `None` for other ops, and for arguments that the op would refuse.
pub fn count(name: &str, inputs: &[Input]) -> Option<i64> {
    let args = Args(inputs);
    let multiply_adds = match name.strip_prefix("aten::")? {
        "mm" | "bmm" | "_scaled_mm" | "_scaled_mm_v2" => matmul(args.sizes(0)?, args.sizes(1)?),
        "addmm" | "addmm_" | "addbmm" | "addbmm_" | "baddbmm" | "baddbmm_"
        | "_addmm_activation" => matmul(args.sizes(1)?, args.sizes(2)?),
        "mv" | "dot" | "vdot" => with_vector(args.sizes(0)?, args.sizes(1)?),
        "addmv" | "addmv_" => with_vector(args.sizes(1)?, args.sizes(2)?),
        "convolution" | "_convolution" | "convolution_overrideable" => convolution(args),
        "convolution_backward" => convolution_backward(args),
        other => attention(other.strip_prefix("_scaled_dot_product_")?, args),
    };
    multiply_adds?.checked_mul(2)
}

#[derive(Clone, Copy)]
struct Args<'a>(&'a [Input]);

impl<'a> Args<'a> {
    fn sizes(self, index: usize) -> Option<&'a [i64]> {
        match self.0.get(index)? {
            Input::Tensor { sizes, .. } => Some(sizes),
            _ => None,
        }
    }

    fn ints(self, index: usize) -> Option<&'a [i64]> {
        match self.0.get(index)? {
            Input::Ints(numbers) => Some(numbers),
            Input::Int(number) => Some(std::slice::from_ref(number)),
            _ => None,
        }
    }

    fn int(self, index: usize) -> Option<i64> {
        self.ints(index)?.first().copied()
    }

    /// One number may stand for all axes.
    fn along(self, index: usize, axis: usize) -> Option<i64> {
        self.ints(index)?.get(axis).copied().or(self.int(index))
    }
}

fn product(factors: &[i64]) -> Option<i64> {
    factors.iter().try_fold(1i64, |product, &factor| {
        product.checked_mul(factor).filter(|_| factor >= 0)
    })
}

fn matmul(a: &[i64], b: &[i64]) -> Option<i64> {
    match (a, b) {
        ([.., _, k], [.., inner, n]) if k == inner => product(&[product(a)?, *n]),
        _ => None,
    }
}

fn with_vector(a: &[i64], vector: &[i64]) -> Option<i64> {
    product(a).filter(|_| vector.len() == 1 && a.last() == vector.last())
}

/// Takes input, weight, bias, stride, padding, dilation and transposed.
fn convolution(args: Args) -> Option<i64> {
    let (input, weight) = (args.sizes(0)?, args.sizes(1)?);
    let transposed = args.int(6)? != 0;
    let mut total = product(&[*input.first()?, product(weight)?])?;
    for (axis, (&size, &filter)) in input.iter().zip(weight).skip(2).enumerate() {
        let positions = if transposed {
            size
        } else {
            let [stride, padding, dilation] = [3, 4, 5].map(|index| args.along(index, axis));
            let padded = size.checked_add(padding?.checked_mul(2)?)?;
            let reach = product(&[dilation?, filter - 1])?.checked_add(1)?;
            padded
                .checked_sub(reach)?
                .checked_div(stride?)?
                .checked_add(1)?
        };
        total = product(&[total, positions])?;
    }
    Some(total)
}

/// Each of the two gradients costs as much as the convolution. `torch.utils.flop_counter` gives
/// more for the weight's, since it takes no account of groups.
fn convolution_backward(args: Args) -> Option<i64> {
    let walked = args.sizes(if args.int(7)? != 0 { 1 } else { 0 })?;
    let &[of_input, of_weight, ..] = args.ints(10)? else {
        return None;
    };
    let times = of_weight.checked_add(of_input)?;
    let positions = product(walked.get(2..)?)?;
    product(&[times, walked[0], positions, product(args.sizes(2)?)?])
}

fn attention(variant: &str, args: Args) -> Option<i64> {
    // The others are made of matmuls, which count for themselves.
    let fused = ["flash_", "efficient_", "cudnn_", "fused_"];
    if !fused.iter().any(|prefix| variant.starts_with(prefix)) {
        return None;
    }
    let is_backward = variant.ends_with("_backward");
    let first = usize::from(is_backward);
    let (&[batch, heads, queries, width], &[_, _, keys, _], &[_, _, _, value_width]) = (
        args.sizes(first)?,
        args.sizes(first + 1)?,
        args.sizes(first + 2)?,
    ) else {
        return None;
    };
    // Going back recomputes the scores, and then takes two products for each of the forward ones.
    let (of_scores, of_values) = if is_backward { (3, 2) } else { (1, 1) };
    let widths = product(&[of_scores, width])?.checked_add(product(&[of_values, value_width])?)?;
    product(&[batch, heads, queries, keys, widths])
}
