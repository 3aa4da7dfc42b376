//! AWQ's and GPTQ's packing, to and from that of [`Packed`].
//!
//! For a matrix of N rows and K columns in G groups, with 4 bits:
//!
//! | | `Packed` | GPTQ | AWQ |
//! |---|---|---|---|
//! | codes | `[N, K/8]` | its transpose | `[K, N/8]`, with a word's rows in [`AWQ_PLACES`] |
//! | zero points | `[N/8, G]` | its transpose, each less one | its transpose, in [`AWQ_PLACES`] |
//! | scales | `[N, G]` | its transpose | its transpose |

use std::array;

use super::{Code, Container, Packed};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Region, Scratch, Tensor};

/// The nibble of an AWQ word that holds each of its 8 rows.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The zero points of a symmetric grid.
const MIDDLE: u32 = 0x8888_8888;

/// From `qweight`, `qzeros` and `scales`, whose shapes have been checked.
pub(super) fn read(container: Container, code: Code, stored: [Tensor; 3]) -> Result<Packed> {
    let [codes, zeros, scales] = stored.map(|part| part.permute(&[1, 0]));
    let (codes, zeros) = match container {
        Container::Awq => {
            let zeros = map_words(zeros?, |word| Ok(word_of(|row| nibble(word, AWQ_PLACES[row]))));
            (from_awq(codes?), zeros)
        }
        Container::Gptq if code == Code::Int4 => {
            (codes?, map_words(zeros?, |word| Ok(word_of(|row| (nibble(word, row) + 1) & 15))))
        }
        Container::Gptq => {
            let plus_one = |word: u32| word.to_le_bytes().map(|zero| zero.wrapping_add(1));
            (codes?, map_words(zeros?, move |word| Ok(u32::from_le_bytes(plus_one(word)))))
        }
        _ => (codes?, zeros?),
    };
    Ok(Packed { zero_points: Some(zeros), ..Packed::new(codes, scales?) })
}

/// The parts of an INT4 matrix, by their names in its module.
pub(super) fn store(container: Container, packed: Packed) -> Result<[(&'static str, Tensor); 3]> {
    let Packed { codes, scales, zero_points, .. } = packed;
    let (rows, groups) = (scales.shape()[0], scales.shape()[1]);
    ensure!(rows.is_multiple_of(8), "{container} needs a multiple of 8 rows, not {rows}");
    let symmetric = || map_words(Tensor::zeros(DType::I32, vec![rows / 8, groups]), |_| Ok(MIDDLE));
    let zeros = zero_points.unwrap_or_else(symmetric);
    let (codes, zeros) = match container {
        Container::Awq => (to_awq(codes), map_words(zeros, |word| Ok(awq_word(|row| nibble(word, row))))),
        Container::Gptq => (codes, map_words(zeros, less_one)),
        _ => (codes, zeros),
    };
    let transposed = |part: Tensor| part.permute(&[1, 0]);
    Ok([("qweight", transposed(codes)?), ("qzeros", transposed(zeros)?), ("scales", transposed(scales)?)])
}

fn less_one(word: u32) -> Result<u32> {
    // Some kernels would read the 15 that stands for it as 16.
    ensure!(
        (0..8).all(|row| nibble(word, row) > 0),
        "GPTQ cannot store the zero point of a group that has no negative weight";
        "run `zoo dequantize` on the model first"
    );
    Ok(word - 0x1111_1111)
}

fn nibble(word: u32, place: usize) -> u32 {
    word >> (4 * place) & 15
}

fn word_of(nibble_at: impl Fn(usize) -> u32) -> u32 {
    (0..8).fold(0, |word, place| word | nibble_at(place) << (4 * place))
}

fn awq_word(nibble_of_row: impl Fn(usize) -> u32) -> u32 {
    (0..8).fold(0, |word, row| word | nibble_of_row(row) << (4 * AWQ_PLACES[row]))
}

fn map_words(words: Tensor, change: impl Fn(u32) -> Result<u32> + Send + Sync + 'static) -> Tensor {
    Tensor::computed(DType::I32, words.shape().to_vec(), vec![words.clone()], move |region, out| {
        words.fill(region, out)?;
        for word in out.as_chunks_mut::<4>().0 {
            *word = change(u32::from_le_bytes(*word))?.to_le_bytes();
        }
        Ok(())
    })
}

fn read_words(words: &Tensor, region: &Region) -> Result<Scratch<u32>> {
    let mut read = Scratch::<u32>::new(region.elements());
    words.fill(region, bytemuck::cast_slice_mut(&mut read))?;
    Ok(read)
}

/// From `[N/8, K]`, where a word holds 8 rows, to `[N, K/8]`, where it holds 8 columns.
fn from_awq(words: Tensor) -> Tensor {
    let shape = vec![words.shape()[0] * 8, words.shape()[1] / 8];
    Tensor::computed(DType::I32, shape, vec![words.clone()], move |region, out| {
        let (rows, columns) = (region.range(0), region.range(1));
        let bands = rows.start / 8..rows.end.div_ceil(8);
        let read =
            read_words(&words, &Region::from_ranges([bands.clone(), columns.start * 8..columns.end * 8]))?;
        for (row, out) in rows.zip(out.chunks_exact_mut(columns.len() * 4)) {
            let band = read[(row / 8 - bands.start) * columns.len() * 8..].as_chunks::<8>().0;
            for (out, words) in out.as_chunks_mut::<4>().0.iter_mut().zip(band) {
                *out = word_of(|column| nibble(words[column], AWQ_PLACES[row % 8])).to_le_bytes();
            }
        }
        Ok(())
    })
}

/// The inverse of [`from_awq`].
fn to_awq(words: Tensor) -> Tensor {
    let shape = vec![words.shape()[0] / 8, words.shape()[1] * 8];
    Tensor::computed(DType::I32, shape, vec![words.clone()], move |region, out| {
        let (bands, columns) = (region.range(0), region.range(1));
        let across = columns.start / 8..columns.end.div_ceil(8);
        let read =
            read_words(&words, &Region::from_ranges([bands.start * 8..bands.end * 8, across.clone()]))?;
        for (band, out) in read.chunks_exact(8 * across.len()).zip(out.chunks_exact_mut(columns.len() * 4)) {
            for (column, out) in columns.clone().zip(out.as_chunks_mut::<4>().0) {
                let words: [u32; 8] =
                    array::from_fn(|row| band[row * across.len() + column / 8 - across.start]);
                *out = awq_word(|row| nibble(words[row], column % 8)).to_le_bytes();
            }
        }
        Ok(())
    })
}
