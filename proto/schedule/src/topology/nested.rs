//! A tree along each axis of a mesh: the root's column first, and every row last.

use super::{
    mesh::{Axis, Mesh},
    tree::{Family, Outline, Tree},
};

/// The axes with their trees, rows first.
pub(crate) struct Nested(Vec<(Axis, Tree)>);

impl Nested {
    /// Takes the trees in the order of a reduction. Where they [do not fit](Nested::fits) it is empty.
    pub(crate) fn new<'a>(places: u32, trees: impl ExactSizeIterator<Item = &'a Tree>) -> Nested {
        let axes = Mesh::ragged(places, trees.len()).map_or(Vec::new(), |mesh| mesh.axes);
        Nested(axes.into_iter().zip(trees.copied()).collect())
    }

    pub(crate) fn fits(&self) -> Result<(), &'static str> {
        if self.0.is_empty() { Err("it needs 4 nodes for two axes, and 8 for three") } else { Ok(()) }
    }

    pub(crate) fn family(&self, place: u32, places: u32) -> Family {
        let (mut parent, mut children) = (0, Vec::new());
        // A place has children along each axis up to the first on which it has a parent.
        for &(axis, tree) in self.0.iter().rev().filter(|(axis, _)| place.is_multiple_of(axis.stride)) {
            let position = axis.position(place);
            let first = place - position * axis.stride;
            let (above, below) = tree.family(position, axis.side.min((places - first).div_ceil(axis.stride)));
            if position > 0 {
                parent = first + above * axis.stride;
            }
            children.extend(below.into_iter().map(|child| first + child * axis.stride));
        }
        (parent, children)
    }

    pub(crate) fn outline(&self) -> Outline {
        self.0.iter().fold(Tree::Flat.outline(1), |inner, &(axis, tree)| {
            let outer = tree.outline(axis.side);
            Outline {
                depth: outer.depth + inner.depth,
                children: outer.children + inner.children,
                neighbours: outer.neighbours + inner.children,
                fill: outer.fill + inner.fill + outer.depth * inner.children,
                uplinks: None,
            }
        })
    }
}
