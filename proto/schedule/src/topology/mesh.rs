//! Nodes laid out along one, two or three axes.

/// One direction of a mesh.
#[derive(Clone, Copy)]
pub(crate) struct Axis {
    /// The places between two neighbours.
    pub stride: u32,
    /// The places in a line.
    pub side: u32,
}

impl Axis {
    /// How far along its line a place is.
    pub(crate) fn position(self, place: u32) -> u32 {
        place / self.stride % self.side
    }
}

/// Places numbered row by row. The first axis runs along a row.
pub(crate) struct Mesh {
    pub axes: Vec<Axis>,
}

impl Mesh {
    /// The squarest mesh that has exactly so many places, and no side of 1 unless it is a line.
    pub(crate) fn exact(places: u32, axes: usize) -> Option<Mesh> {
        factors(places, axes as u32).map(Mesh::of)
    }

    /// The squarest mesh with no side of 1 that holds so many places. Its last lines may be short.
    pub(crate) fn ragged(places: u32, axes: usize) -> Option<Mesh> {
        let mut rest = places;
        let sides = (1..=axes as u32).rev().map(|left| {
            let side = root(rest - 1, left) + 1;
            rest = rest.div_ceil(side);
            side
        });
        (places >= 1 << axes).then(|| Mesh::of(sides))
    }

    pub(crate) fn of(sides: impl IntoIterator<Item = u32>) -> Mesh {
        let mut next = 1;
        let axes = sides.into_iter().map(|side| {
            let stride = next;
            next *= side;
            Axis { stride, side }
        });
        Mesh { axes: axes.collect() }
    }

    /// Moves `place` forward, round each axis, by the position of `offset` on that axis.
    pub(crate) fn ahead(&self, place: u32, offset: u32) -> u32 {
        self.axes.iter().map(|axis| (axis.position(place) + axis.position(offset)) % axis.side * axis.stride).sum()
    }

    /// Undoes [`Mesh::ahead`].
    pub(crate) fn behind(&self, place: u32, offset: u32) -> u32 {
        let back = |axis: &Axis| (axis.position(place) + axis.side - axis.position(offset)) % axis.side * axis.stride;
        self.axes.iter().map(back).sum()
    }
}

/// The largest number whose `degree`th power is at most `number`.
fn root(number: u32, degree: u32) -> u32 {
    match degree {
        1 => number,
        _ => (1..).take_while(|&side: &u64| side.pow(degree) <= number.into()).count() as u32,
    }
}

fn factors(number: u32, count: u32) -> Option<Vec<u32>> {
    if count == 1 {
        return Some(vec![number]);
    }
    let mut divisors = (2..=root(number, count)).rev().filter(|&side| number.is_multiple_of(side));
    divisors.find_map(|side| Some([factors(number / side, count - 1)?, vec![side]].concat()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sides(mesh: Option<Mesh>) -> Vec<u32> {
        mesh.iter().flat_map(|mesh| &mesh.axes).map(|axis| axis.side).collect()
    }

    #[test]
    fn meshes_are_as_square_as_their_places_allow() {
        assert_eq!(
            [8, 12, 13, 4096].map(|places| sides(Mesh::exact(places, 2))),
            [&[4, 2][..], &[4, 3], &[], &[64; 2]]
        );
        assert_eq!([9, 12, 4096].map(|places| sides(Mesh::exact(places, 3))), [&[][..], &[3, 2, 2], &[16; 3]]);
        assert_eq!([3, 8, 13].map(|places| sides(Mesh::ragged(places, 2))), [&[][..], &[3, 3], &[4, 4]]);
        assert_eq!([7, 9, 4096].map(|places| sides(Mesh::ragged(places, 3))), [&[][..], &[3, 2, 2], &[16; 3]]);
    }
}
