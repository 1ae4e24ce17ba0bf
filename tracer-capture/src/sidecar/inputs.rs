//! Decodes an operator's inputs.

use tracer_common::sidecar::ops::input;
use tracer_store::event::Input;

/// By `ScalarType`, as torch.profiler spells them.
const DTYPES: [&str; 27] = [
    "unsigned char",
    "signed char",
    "short int",
    "int",
    "long int",
    "c10::Half",
    "float",
    "double",
    "c10::complex<c10::Half>",
    "c10::complex<float>",
    "c10::complex<double>",
    "bool",
    "c10::qint8",
    "c10::quint8",
    "c10::qint32",
    "c10::BFloat16",
    "c10::quint4x2",
    "c10::quint2x4",
    "c10::bits1x8",
    "c10::bits2x4",
    "c10::bits4x2",
    "c10::bits8",
    "c10::bits16",
    "c10::Float8_e5m2",
    "c10::Float8_e4m3fn",
    "c10::Float8_e5m2fnuz",
    "c10::Float8_e4m3fnuz",
];
const UNSIGNED_DTYPES: [&str; 3] = ["short unsigned int", "unsigned int", "long unsigned int"];

pub fn decode(mut words: &[u64]) -> Option<Vec<Input>> {
    let mut inputs = Vec::new();
    while let Some(&head) = words.split_off_first() {
        inputs.push(match head & 0xff {
            input::TENSOR => {
                let mut dtypes = DTYPES.iter().chain(&UNSIGNED_DTYPES);
                Input::Tensor {
                    sizes: values(head, &mut words)?,
                    dtype: dtypes
                        .nth(usize::from((head >> 8) as u8))
                        .unwrap_or(&"unknown"),
                }
            }
            input::TENSORS => {
                let sizes = (0..head >> 16).map(|_| values(*words.split_off_first()?, &mut words));
                Input::Tensors(sizes.collect::<Option<_>>()?)
            }
            input::INT => Input::Int(*words.split_off_first()? as i64),
            input::INTS => Input::Ints(values(head, &mut words)?),
            input::SCALAR => Input::Scalar,
            input::OTHER => Input::Other,
            _ => return None,
        });
    }
    Some(inputs)
}

fn values(head: u64, words: &mut &[u64]) -> Option<Vec<i64>> {
    let values = words.split_off(..(head >> 16) as usize)?;
    Some(bytemuck::cast_slice(values).to_vec())
}
