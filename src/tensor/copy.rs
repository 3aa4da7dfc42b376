//! Strided copies between buffers: the only place where elements change order.

/// A transpose walks this many rows of the source side by side, so that they stay in the cache.
const STRIP: usize = 256;

/// One loop of a copy, with strides in elements.
#[derive(Clone, Copy)]
pub(super) struct Loop {
    pub len: usize,
    pub to: usize,
    pub from: usize,
}

/// Copies the elements, of `size` bytes each, that nested loops reach.
pub(super) fn copy(to: &mut [u8], from: &[u8], size: usize, loops: impl IntoIterator<Item = Loop>) {
    let loops = simplify(loops);
    match size {
        1 => nest::<1>(to.as_chunks_mut().0, from.as_chunks().0, loops),
        2 => nest::<2>(to.as_chunks_mut().0, from.as_chunks().0, loops),
        4 => nest::<4>(to.as_chunks_mut().0, from.as_chunks().0, loops),
        _ => nest::<8>(to.as_chunks_mut().0, from.as_chunks().0, loops),
    }
}

/// The same loops, innermost first by their stride in the target, and merged where they can be.
pub(super) fn simplify(loops: impl IntoIterator<Item = Loop>) -> Vec<Loop> {
    let mut loops: Vec<Loop> = loops.into_iter().filter(|each| each.len > 1).collect();
    loops.sort_by_key(|each| each.to);
    loops.dedup_by(|outer, inner| {
        let continues = outer.to == inner.to * inner.len && outer.from == inner.from * inner.len;
        if continues {
            inner.len *= outer.len;
        }
        continues
    });
    loops
}

fn nest<const N: usize>(to: &mut [[u8; N]], from: &[[u8; N]], mut loops: Vec<Loop>) {
    // The plane of the two innermost loops holds the fastest axis of each side.
    loops.resize(loops.len().max(2), Loop { len: 1, to: 1, from: 1 });
    if let Some(fastest) = (1..loops.len()).min_by_key(|&index| loops[index].from) {
        loops.swap(1, fastest);
    }
    let (across, down, outer) = (loops[0], loops[1], &loops[2..]);
    for mut count in 0..outer.iter().map(|each| each.len).product() {
        let (mut to_at, mut from_at) = (0, 0);
        for each in outer {
            to_at += count % each.len * each.to;
            from_at += count % each.len * each.from;
            count /= each.len;
        }
        plane(&mut to[to_at..], &from[from_at..], across, down);
    }
}

fn plane<const N: usize>(to: &mut [[u8; N]], from: &[[u8; N]], across: Loop, down: Loop) {
    if (across.to, across.from) == (1, 1) {
        for row in 0..down.len {
            to[row * down.to..][..across.len].copy_from_slice(&from[row * down.from..][..across.len]);
        }
        return;
    }
    if across.len > STRIP && across.from > down.from {
        for first in (0..across.len).step_by(STRIP) {
            let strip = Loop { len: STRIP.min(across.len - first), ..across };
            plane(&mut to[first * across.to..], &from[first * across.from..], strip, down);
        }
        return;
    }
    let (rows, columns) = match (N, across.to, down.from) {
        (2, 1, 1) => transpose::<N, 1, 1>(to, from, across, down),
        (2, 1, 2) => transpose::<N, 1, 2>(to, from, across, down),
        (2, 2, 1) => transpose::<N, 2, 1>(to, from, across, down),
        (1, 1, 1) | (4, 1, 1) => transpose::<N, 1, 1>(to, from, across, down),
        _ => (0, 0),
    };
    for row in 0..down.len {
        for column in if row < rows { columns } else { 0 }..across.len {
            to[row * down.to + column * across.to] = from[row * down.from + column * across.from];
        }
    }
}

/// Transposes the whole 8 x 8 blocks of a plane whose elements lie `TO` and `FROM` apart on the two
/// sides, and returns how many rows and columns that covers.
fn transpose<const N: usize, const TO: usize, const FROM: usize>(
    to: &mut [[u8; N]],
    from: &[[u8; N]],
    across: Loop,
    down: Loop,
) -> (usize, usize) {
    let (rows, columns) = (down.len / 8 * 8, across.len / 8 * 8);
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    if N == 2 {
        let (to, from) = (to.as_flattened_mut().as_chunks_mut().0, from.as_flattened().as_chunks().0);
        super::transpose::blocks::<TO, FROM>(to, from, across, down);
        return (rows, columns);
    }
    for row in (0..rows).step_by(8) {
        for column in (0..columns).step_by(8) {
            let lines: [&[[u8; N]]; 8] = std::array::from_fn(|line| {
                &from[(column + line) * across.from + row * FROM..][..7 * FROM + 1]
            });
            for index in 0..8 {
                let out = &mut to[(row + index) * down.to + column * TO..][..7 * TO + 1];
                for line in 0..8 {
                    out[line * TO] = lines[line][index * FROM];
                }
            }
        }
    }
    (rows, columns)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transpose_moves_each_element_and_leaves_the_gaps_alone() {
        let (rows, columns) = (19, 27);
        for (to_step, from_step) in [(1, 1), (1, 2), (2, 1)] {
            let across = Loop { len: columns, to: to_step, from: rows * from_step + 3 };
            let down = Loop { len: rows, to: columns * to_step + 5, from: from_step };
            let from: Vec<u16> = (0..columns * across.from).map(|at| (at * 61) as u16).collect();
            let mut to: Vec<u16> = (0..rows * down.to).map(|at| !(at as u16)).collect();
            let mut expected = to.clone();
            for row in 0..rows {
                for column in 0..columns {
                    expected[row * down.to + column * across.to] =
                        from[row * down.from + column * across.from];
                }
            }
            copy(bytemuck::cast_slice_mut(&mut to), bytemuck::cast_slice(&from), 2, [across, down]);
            assert_eq!(to, expected, "steps of {to_step} and {from_step}");
        }
    }
}
