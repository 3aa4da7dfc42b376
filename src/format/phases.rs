//! Orders the tensors of a safetensors file so that they can share blocks with their source.
//!
//! The format allows no gap between tensors. So the header's padding gives one [phase](crate::tensor::BLOCK),
//! the tensors that need it come first, and small tensors of odd sizes then lead on to the next phase.

use std::collections::BTreeMap;

use crate::tensor::{BLOCK, LONG_RUN, Tensor};

/// Offsets stay multiples of this, the size of the widest type.
const UNIT: u64 = 8;
/// The most small tensors that are tried for one step between phases.
const MOST_TRIED: usize = 256;

pub type Named<'a> = (&'a String, &'a Tensor);

/// Takes out the tensors that are to come first. Returns the phase at which they must start, and them in order.
pub fn take_aligned<'a>(rest: &mut Vec<Named<'a>>) -> Option<(u64, Vec<Named<'a>>)> {
    let size = |(_, tensor): &Named| tensor.bytes() as u64;
    let is_whole_blocks =
        |named: &mut Named| named.1.bytes() >= LONG_RUN && size(named).is_multiple_of(BLOCK);
    let large = rest.extract_if(.., is_whole_blocks);
    let large: Vec<_> =
        large.map(|named| (named.1.phase().filter(|phase| phase % UNIT == 0), named)).collect();
    if large.is_empty() {
        return None;
    }
    let mut shared = BTreeMap::<u64, u64>::new();
    for (phase, named) in &large {
        phase.inspect(|&phase| *shared.entry(phase).or_default() += size(named));
    }
    // Computed tensors join the first phase. If that is free, it is 0, so that later outputs need only one.
    let first = shared.iter().max_by_key(|(_, bytes)| **bytes).map_or(0, |(phase, _)| *phase);
    let mut groups = BTreeMap::<u64, Vec<Named>>::new();
    large
        .into_iter()
        .for_each(|(phase, named)| groups.entry(phase.unwrap_or(first)).or_default().push(named));

    let (mut order, mut phase) = (Vec::new(), first);
    loop {
        order.extend(groups.remove(&phase).unwrap_or_default());
        let sizes = Vec::from_iter(rest.iter().map(size));
        let Some((next, fillers)) = steps_to(phase, &sizes, |phase| groups.contains_key(&phase)) else {
            break;
        };
        order.extend(fillers.into_iter().map(|index| rest.remove(index)));
        phase = next;
    }
    order.extend(groups.into_values().flatten());
    Some((first, order))
}

/// A wanted phase that some of `sizes` lead to from `start`, and the indices of those, from the last down.
fn steps_to(start: u64, sizes: &[u64], is_wanted: impl Fn(u64) -> bool) -> Option<(u64, Vec<usize>)> {
    let moves = sizes.iter().enumerate().filter(|(_, size)| *size % UNIT == 0 && *size % BLOCK != 0);
    let mut reached = BTreeMap::from([(start, Vec::new())]);
    for (index, size) in moves.take(MOST_TRIED) {
        for from in Vec::from_iter(reached.keys().copied()) {
            let to = (from + size) % BLOCK;
            if !reached.contains_key(&to) {
                let way = [&[index], &reached[&from][..]].concat();
                if is_wanted(to) {
                    return Some((to, way));
                }
                reached.insert(to, way);
            }
        }
    }
    None
}
