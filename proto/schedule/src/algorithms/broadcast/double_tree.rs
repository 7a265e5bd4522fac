//! Double-tree broadcast, after Sanders, Speck and Träff: each half goes down a binary tree of its own, and
//! the inner nodes of one tree are leaves of the other.
//!
//! Always applies. Cost: ceil(log2 p) rounds, n bytes a link.

use crate::algorithms::{Builder, Method, phases::tree};

pub(crate) const METHOD: Method = Method { applies: |_| Ok(()), load: tree::double_load, build };

fn build(b: &mut Builder) {
    tree::broadcast(b, &tree::double(b));
}
