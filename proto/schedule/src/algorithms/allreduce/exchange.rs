//! Exchange allreduce and barrier: along each axis in turn, every node sends all that it has to the rest of
//! its line.
//!
//! Applies where partial results are allowed, and a mesh where p has as many factors.
//! Cost: with k axes, k rounds and about nk(p^(1/k) - 1) bytes a link.

use muster_api::Node;

use crate::algorithms::{Applies, Builder, Load, Method, Shape, phases::route::Route};
use crate::model::Part;

pub(crate) const METHOD: Method = Method { applies, load, build };

fn applies(shape: &Shape) -> Applies {
    Route::reducing(shape.nodes, shape.phases.patterns).can_reduce(shape)
}

fn load(shape: &Shape) -> Load {
    let route = Route::reducing(shape.nodes, shape.phases.patterns);
    let wire = route.mesh.axes.iter().map(|axis| f64::from(axis.side - 1)).sum();
    let pass = route.load(shape, wire, wire);
    Load { combined: wire + pass.rounds + shape.most, uplinks: route.uplinks(shape, |_| 1.0), ..pass }
}

fn build(b: &mut Builder) {
    let mesh = Route::reducing(b.nodes, b.phases.patterns).mesh;
    let (here, mut inputs) = (b.node.0, b.read_all(0, Part::WHOLE));
    for axis in mesh.axes.iter().filter(|axis| axis.side > 1) {
        let ours = b.combine(inputs);
        inputs = vec![ours];
        for offset in (1..axis.side).map(|distance| distance * axis.stride) {
            b.send(Node(mesh.ahead(here, offset)), ours);
            inputs.push(b.recv(Node(mesh.behind(here, offset)), Part::WHOLE));
        }
        // All of a line take the same order, from its last node to its first, to get the same bits.
        inputs.rotate_left(axis.position(here) as usize + 1);
    }
    let result = b.complete(inputs);
    b.write_all(0, result);
}
