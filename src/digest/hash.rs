//! The digest of a tensor's values. `docs/ci.md` states the definition; changing it needs a new version.

use std::fmt;
use std::str::FromStr;

use half::f16;
use serde::{Deserialize, Serialize};

use crate::context::{Task, progress};
use crate::engine::Tiling;
use crate::error::{AddContext, Error, Result};
use crate::tensor::{DType, Tensor};
use crate::verify::read;
use crate::verify::tiles::reduce;

/// Elements hashed together. Blocks are independent, so any thread can take any of them.
const BLOCK: usize = 1 << 18;

/// 256 bits of BLAKE3, written in hex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Hash(blake3::Hash);

/// The digest of each tensor.
pub fn tensors(tensors: &[&Tensor]) -> Result<Vec<Hash>> {
    let tilings: Vec<Tiling> =
        tensors.iter().map(|&tensor| Tiling::of(std::slice::from_ref(tensor), BLOCK)).collect();
    let blocks = |index: usize, elements| -> Result<Vec<Hash>> {
        let (dtype, tile) = (tensors[index].dtype(), read(tensors[index], &elements)?);
        Ok(tile.chunks(BLOCK * dtype.size()).map(|block| Hash::of_block(dtype, block)).collect())
    };
    reduce(&tilings, &progress(Task::Reading), blocks, |index, tiles| {
        Hash::of_tensor(tensors[index].shape(), tiles.concat())
    })
}

impl Hash {
    pub fn of_text(text: &str) -> Self {
        Self(blake3::hash(text.as_bytes()))
    }

    /// One block, in the narrowest float type that holds all of it, so that widening changes nothing.
    pub fn of_block(dtype: DType, bytes: &[u8]) -> Self {
        match narrowed(dtype, bytes) {
            Some((dtype, bytes)) => Self::of_block(dtype, &bytes),
            None => {
                Self(blake3::Hasher::new().update(bytes).update(dtype.torch_name().as_bytes()).finalize())
            }
        }
    }

    fn of_tensor(shape: &[usize], blocks: impl IntoIterator<Item = Self>) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(format!("{shape:?}").as_bytes());
        for block in blocks {
            hasher.update(block.0.as_bytes());
        }
        Self(hasher.finalize())
    }
}

/// The same values, bit for bit, in a type that comes earlier in bfloat16, float16, float32, float64.
fn narrowed(dtype: DType, bytes: &[u8]) -> Option<(DType, Vec<u8>)> {
    let as_bf16 = |bits: u32| (bits as u16 == 0).then_some(((bits >> 16) as u16).to_le_bytes());
    match dtype {
        DType::F16 => {
            // Widening would quieten a signalling NaN, and so hide a bit.
            let widened = |half| Some(f16::from_le_bytes(half)).filter(|half| !half.is_nan());
            Some((DType::BF16, convert(bytes, |half| as_bf16(widened(half)?.to_f32().to_bits()))?))
        }
        DType::F32 => {
            if let Some(bytes) = convert(bytes, |single| as_bf16(u32::from_le_bytes(single))) {
                return Some((DType::BF16, bytes));
            }
            let as_f16 = |single| {
                let value = f32::from_le_bytes(single);
                Some(f16::from_f32(value)).filter(|half| half.to_f32() == value).map(f16::to_le_bytes)
            };
            Some((DType::F16, convert(bytes, as_f16)?))
        }
        DType::F64 => {
            let as_f32 = |double| {
                let value = f64::from_le_bytes(double);
                Some(value as f32).filter(|single| f64::from(*single) == value).map(f32::to_le_bytes)
            };
            Some((DType::F32, convert(bytes, as_f32)?))
        }
        _ => None,
    }
}

/// Every element converted, unless one cannot be.
fn convert<const FROM: usize, const TO: usize>(
    bytes: &[u8],
    exactly: impl Fn([u8; FROM]) -> Option<[u8; TO]>,
) -> Option<Vec<u8>> {
    let elements = bytes.as_chunks().0;
    let converts = |batch: &[[u8; FROM]]| batch.iter().fold(true, |all, one| all & exactly(*one).is_some());
    elements.chunks(256).all(converts).then(|| {
        elements.iter().map(|one| exactly(*one).unwrap_or([0; TO])).collect::<Vec<_>>().into_flattened()
    })
}

impl fmt::Display for Hash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Hash {
    type Err = Error;

    fn from_str(hex: &str) -> Result<Self> {
        blake3::Hash::from_hex(hex).ok().map(Self).context("a digest is 64 hexadecimal digits")
    }
}

impl From<Hash> for String {
    fn from(digest: Hash) -> Self {
        digest.to_string()
    }
}

impl TryFrom<String> for Hash {
    type Error = Error;

    fn try_from(hex: String) -> Result<Self> {
        hex.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::from_f32;

    fn stored(dtype: DType, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; values.len() * dtype.size()];
        from_f32(dtype, values, &mut bytes).unwrap();
        bytes
    }

    #[test]
    fn every_type_that_holds_the_values_gives_one_digest() {
        use DType::{BF16, F16, F32, F64};
        let cases: [(&[f32], &[DType]); 4] = [
            (&[1.5, -0.0, f32::INFINITY], &[BF16, F16, F32, F64]),
            (&[1.5, 2f32.powi(-60)], &[BF16, F32, F64]),
            (&[1.5, 1.0 + 2f32.powi(-10)], &[F16, F32, F64]),
            (&[1.5, 0.1], &[F32, F64]),
        ];
        for (values, dtypes) in cases {
            let digest = |dtype| Hash::of_block(dtype, &stored(dtype, values));
            for dtype in [BF16, F16, F32, F64] {
                assert_eq!(digest(dtype) == digest(F64), dtypes.contains(&dtype), "{values:?} in {dtype}");
            }
        }
    }

    #[test]
    fn every_bit_counts() {
        for dtype in [DType::BF16, DType::F16, DType::F32, DType::F64] {
            let bytes = stored(dtype, &[0.0, 1.25, f32::NAN, f32::INFINITY]);
            for bit in 0..bytes.len() * 8 {
                let mut flipped = bytes.clone();
                flipped[bit / 8] ^= 1 << (bit % 8);
                assert_ne!(Hash::of_block(dtype, &flipped), Hash::of_block(dtype, &bytes), "{dtype} {bit}");
            }
        }
    }

    #[test]
    fn the_same_bytes_in_another_type_or_shape_differ() {
        let block = Hash::of_block(DType::BF16, &[1, 2, 3, 4]);
        assert_ne!(block, Hash::of_block(DType::F16, &[1, 2, 3, 4]));
        assert_ne!(Hash::of_tensor(&[1, 2], [block]), Hash::of_tensor(&[2, 1], [block]));
    }
}
