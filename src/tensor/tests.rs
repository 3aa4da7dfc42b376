//! Lazy tensors against index arithmetic done one element at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;

use super::*;

/// A tensor beside the values that it must have.
#[derive(Clone)]
struct Pair {
    tensor: Tensor,
    values: Vec<u16>,
}

struct LikeFile(Vec<u8>);

impl ByteSource for LikeFile {
    fn name(&self) -> String {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.0.read_at(offset, out)
    }

    fn version(&self) -> String {
        self.0.version()
    }

    fn is_whole_file(&self) -> bool {
        true
    }
}

fn indices(region: &Region) -> impl Iterator<Item = Vec<usize>> {
    let steps = strides(&region.shape);
    (0..region.elements()).map(move |n| {
        (0..steps.len()).map(|axis| region.start[axis] + n / steps[axis] % region.shape[axis]).collect()
    })
}

impl Pair {
    fn random(rng: &mut Rng, shape: &[usize]) -> Self {
        let values: Vec<u16> = (0..shape.iter().product()).map(|_| rng.u16(..)).collect();
        let file = Arc::new(LikeFile(bytemuck::cast_slice(&values).to_vec()));
        let tensor = Tensor::stored(file, 0, DType::U16, shape.to_vec());
        Self { tensor: tensor.unwrap(), values }
    }

    fn at(&self, index: &[usize]) -> u16 {
        self.values[region::dot(index, &strides(self.tensor.shape()))]
    }

    fn of(tensor: Result<Tensor>, value: impl Fn(Vec<usize>) -> u16) -> Self {
        let tensor = tensor.unwrap();
        Self { values: indices(&Region::whole(tensor.shape())).map(value).collect(), tensor }
    }

    fn check(&self, region: &Region) {
        let mut read = vec![0u16; region.elements()];
        self.tensor.fill(region, bytemuck::cast_slice_mut(&mut read)).unwrap();
        assert!(indices(region).map(|index| self.at(&index)).eq(read), "{region} of {:?}", self.tensor);
    }

    fn step(&self, rng: &mut Rng) -> Self {
        let mut shape = self.tensor.shape().to_vec();
        let axis = rng.usize(..shape.len());
        match rng.u8(..5) {
            0 => {
                let region = random_region(rng, &shape);
                Self::of(self.tensor.crop(&region), |index| {
                    self.at(&index.iter().zip(&region.start).map(|(a, b)| a + b).collect::<Vec<_>>())
                })
            }
            1 => {
                let mut order: Vec<usize> = (0..shape.len()).collect();
                rng.shuffle(&mut order);
                Self::of(self.tensor.permute(&order), |index| {
                    let mut source = index.clone();
                    order.iter().zip(index).for_each(|(&axis, i)| source[axis] = i);
                    self.at(&source)
                })
            }
            2 => {
                let seam = std::mem::replace(&mut shape[axis], rng.usize(1..5));
                let other = Self::random(rng, &shape);
                Self::of(
                    Tensor::concat(vec![self.tensor.clone(), other.tensor.clone()], axis),
                    |mut index| {
                        if index[axis] < seam {
                            return self.at(&index);
                        }
                        index[axis] -= seam;
                        other.at(&index)
                    },
                )
            }
            3 => {
                let len = shape[axis];
                let first = (2..len).find(|factor| len.is_multiple_of(*factor)).unwrap_or(1);
                shape.splice(axis..=axis, [first, len / first]);
                let seam = rng.usize(..=first);
                let split = self.tensor.reshape(shape).unwrap();
                let halves = [0..seam, seam..first].map(|half| split.slice(axis, half).unwrap());
                Self { tensor: Tensor::concat(halves.into(), axis).unwrap(), values: self.values.clone() }
            }
            _ => {
                shape.rotate_left(axis);
                shape.insert(axis, 1);
                Self { tensor: self.tensor.reshape(shape).unwrap(), values: self.values.clone() }
            }
        }
    }
}

fn random_region(rng: &mut Rng, shape: &[usize]) -> Region {
    Region::from_ranges(shape.iter().map(|&len| {
        let start = rng.usize(..len.div_ceil(2));
        start..rng.usize(start + 1..=len)
    }))
}

#[test]
fn every_element_is_traced_to_a_run_that_the_file_has() {
    let (mut rng, mut longest) = (Rng::with_seed(2), 0);
    for _ in 0..300 {
        let shape: Vec<usize> = (0..rng.usize(1..4)).map(|_| rng.usize(1..9)).collect();
        let Pair { tensor, values } =
            (0..3).fold(Pair::random(&mut rng, &shape), |pair, _| pair.step(&mut rng));
        for element in 0..values.len() {
            let (source, offset, count) = tensor.trace(element).unwrap();
            let mut stored = vec![0u16; count];
            source.read_at(offset, bytemuck::cast_slice_mut(&mut stored)).unwrap();
            assert_eq!(stored, values[element..element + count], "{element} of {tensor:?}");
            longest = longest.max(count);
        }
    }
    assert!(longest > 100);
}

#[test]
fn any_region_of_any_chain_of_steps_is_right() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..300 {
        let shape: Vec<usize> = (0..rng.usize(1..4)).map(|_| rng.usize(1..14)).collect();
        let mut pair = Pair::random(&mut rng, &shape);
        for _ in 0..4 {
            pair = pair.step(&mut rng);
            pair.check(&random_region(&mut rng, pair.tensor.shape()));
        }
    }
}

#[test]
fn interleaving_is_right_across_the_buffer_limit() {
    let mut rng = Rng::with_seed(2);
    let (rows, columns) = (301, 1003);
    let halves = [Pair::random(&mut rng, &[rows, columns]), Pair::random(&mut rng, &[rows, columns])];
    let factors = [
        Factor { len: rows, from: Step { axis: 0, by: 1 }, to: Step { axis: 1, by: 2 } },
        Factor { len: columns, from: Step { axis: 1, by: 1 }, to: Step { axis: 0, by: 1 } },
    ];
    let piece = |half: usize| {
        (
            halves[half].tensor.clone(),
            Lattice { from: vec![0, 0], to: vec![0, half], factors: factors.to_vec() },
        )
    };
    let woven = Pair::of(Tensor::gather(vec![columns, 2 * rows], vec![piece(0), piece(1)]), |index| {
        halves[index[1] % 2].at(&[index[1] / 2, index[0]])
    });
    woven.check(&Region::from_ranges([3..columns, 1..2 * rows - 1]));

    let back = factors.map(|Factor { len, from, to }| Factor { len, from: to, to: from }).to_vec();
    let odd = Tensor::gather(
        vec![rows, columns],
        vec![(woven.tensor, Lattice { from: vec![0, 1], to: vec![0, 0], factors: back })],
    );
    assert!(odd.unwrap().same_bytes(&halves[1].tensor).unwrap());
}

#[test]
fn chunks_may_form_a_pinwheel_but_no_gap_or_overlap() {
    let whole = Pair::random(&mut Rng::with_seed(3), &[3, 3]);
    let chunk = |ranges: [std::ops::Range<usize>; 2]| {
        let region = Region::from_ranges(ranges);
        (region.start.clone(), whole.tensor.crop(&region).unwrap())
    };
    let mut chunks = [[0..1, 0..2], [0..2, 2..3], [2..3, 1..3], [1..3, 0..1]].map(chunk).to_vec();
    let join = |chunks: &Vec<_>| Tensor::from_chunks(DType::U16, vec![3, 3], chunks.clone());
    assert_eq!(join(&chunks).unwrap_err().to_string(), "no chunk covers the region [1..2, 1..2]");
    chunks.push(chunk([1..2, 1..2]));
    assert!(join(&chunks).unwrap().same_bytes(&whole.tensor).unwrap());
    chunks.push(chunk([0..1, 0..1]));
    assert!(join(&chunks).unwrap_err().to_string().starts_with("several chunks"));
}

#[test]
fn a_bad_crc_is_found_whatever_is_read() {
    let mut rng = Rng::with_seed(4);
    for corrupt in [false, true].repeat(50) {
        let mut bytes: Vec<u8> = (0..400).map(|_| rng.u8(..)).collect();
        let crc = crc32fast::hash(&bytes[16..]);
        bytes[rng.usize(16..400)] ^= u8::from(corrupt);
        let source = CrcChecked::new(Arc::new(bytes), 16..400, crc, "test");
        let tensor = Tensor::stored(source, 0, DType::U8, vec![16, 24]).unwrap();
        let read = |_| tensor.crop(&random_region(&mut rng, &[16, 24]))?.to_bytes().map(drop);
        assert_eq!((0..4).try_for_each(read).and_then(|()| settle([&tensor])).is_err(), corrupt);
    }
}

#[test]
fn narrowing_rounds_as_the_half_crate_does_and_refuses_overflow() {
    let mut rng = Rng::with_seed(5);
    let ties = (0..1000).map(|n| f32::from_bits(0x3f80_8000 + (n << 16)));
    let values: Vec<f32> = (0..9000).map(|_| f32::from_bits(rng.u32(..))).chain(ties).collect();
    let wide =
        Tensor::from_bytes(DType::F32, vec![values.len()], bytemuck::cast_slice(&values).to_vec()).unwrap();
    let expected: Vec<u8> =
        values.iter().flat_map(|&value| half::bf16::from_f32(value).to_le_bytes()).collect();
    assert_eq!(wide.cast(DType::BF16).unwrap().to_bytes().unwrap(), expected);
    assert!(wide.cast(DType::F16).unwrap().to_bytes().is_err());
}

#[test]
fn an_output_of_a_joint_gives_any_region() {
    let mut rng = Rng::with_seed(6);
    let input = Pair::random(&mut rng, &[37, 5]);
    let source = input.tensor.clone();
    let output = JointOutput { dtype: DType::U16, shape: vec![37, 5], band_rows: 8 };
    let copies = Joint::tensors(vec![source.clone()], vec![output], move |bands, outs| {
        source.fill_flat(bands.start * 40, outs[0])
    });
    let copy = Pair { tensor: copies[0].clone(), values: input.values };
    (0..50).for_each(|_| copy.check(&random_region(&mut rng, &[37, 5])));
}

/// Zeros, counting the reads.
struct Counted(usize, AtomicUsize);

impl ByteSource for Counted {
    fn name(&self) -> String {
        "zeros".into()
    }

    fn size(&self) -> u64 {
        self.0 as u64
    }

    fn read_at(&self, _: u64, out: &mut [u8]) -> Result<()> {
        self.1.fetch_add(1, Relaxed);
        out.fill(0);
        Ok(())
    }

    fn version(&self) -> String {
        String::new()
    }
}

#[test]
fn steps_after_a_transpose_do_not_read_it_element_by_element() {
    let (rows, columns) = (20_000, 2048);
    let source = Arc::new(Counted(2 * rows * columns, AtomicUsize::new(0)));
    let stored = Tensor::stored(source.clone(), 0, DType::BF16, vec![rows, columns]).unwrap();
    let transposed = stored.permute(&[1, 0]).unwrap();
    let halves = [10_000..rows, 0..10_000].map(|half| transposed.slice(1, half).unwrap());
    let shard = transposed.reshape(vec![columns, 2, 2, 5000]).unwrap().slice(2, 0..1).unwrap();
    for tensor in [Tensor::concat(halves.into(), 1).unwrap(), shard] {
        let mut tile = vec![0; tensor.bytes() / columns * 32];
        tensor.fill_flat(0, &mut tile).unwrap();
        assert!(source.1.swap(0, Relaxed) <= rows);
    }
}
