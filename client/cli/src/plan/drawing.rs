//! What is shown of a choice's messages, and its form as text.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use muster_api::{Kind, Location};
use muster_schedule::Transfer;

use crate::words::counted;

/// The most nodes that are shown of a tree.
const TREE_NODES: usize = 64;
/// Up to here all nodes' messages are shown, and past it the first node's.
const ALL_NODES: u32 = 16;
/// The most rounds that are shown, and the most arrows of the first node.
const ROUNDS: u32 = 32;
const ARROWS: usize = 48;
/// Text is wrapped here.
const WIDTH: usize = 100;

pub(super) struct Drawing {
    pub caption: String,
    pub figure: Figure,
}

pub(super) enum Figure {
    /// Each carries a part of the data, to the root or from it.
    Trees { trees: Vec<Branch>, inward: bool },
    /// In order, with no two alike.
    Rounds(Vec<Arrow>),
}

/// A node of a tree, with those below it.
pub(super) struct Branch {
    pub node: u32,
    pub children: Vec<Branch>,
    /// The nodes below it that are under none of `children`, and are not shown.
    pub hidden: usize,
    /// The name of its location, unless its parent is there too or all nodes are.
    pub location: Option<String>,
}

/// All that one node sends to another in a round.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Arrow {
    pub round: u32,
    pub from: u32,
    pub to: u32,
    /// Whether it leaves its rack.
    pub crosses: bool,
}

impl Drawing {
    /// The root must be on node 0.
    pub(super) fn new(kind: Kind, locations: &[Location], transfers: &[Transfer]) -> Drawing {
        let (nodes, inward) = (locations.len() as u32, kind == Kind::Reduce);
        let is_forest = transfers.iter().all(|transfer| transfer.part.of <= 2)
            && transfers.len() as u32 == (nodes - 1) * transfers.first().map_or(1, |transfer| transfer.part.of);
        if !(is_forest && (inward || kind == Kind::Broadcast)) {
            return Drawing::rounds(locations, transfers);
        }
        let mut families: BTreeMap<u32, HashMap<u32, Vec<u32>>> = BTreeMap::new();
        for &Transfer { from, to, part, .. } in transfers {
            let (parent, child) = if inward { (to.0, from.0) } else { (from.0, to.0) };
            families.entry(part.index).or_default().entry(parent).or_default().push(child);
        }
        let trees: Vec<Branch> = families.values().map(|families| Branch::root(families, locations)).collect();
        let what = if trees.len() == 1 { "The tree of nodes" } else { "Two trees of nodes, each for half the data" };
        let caption = format!("{what}; data flows {} node 0", if inward { "to" } else { "from" });
        Drawing { caption, figure: Figure::Trees { trees, inward } }
    }

    fn rounds(locations: &[Location], transfers: &[Transfer]) -> Drawing {
        let nodes = locations.len() as u32;
        let arrows = transfers.iter().map(|&Transfer { round, from, to, .. }| Arrow {
            round,
            from: from.0,
            to: to.0,
            crosses: locations[from.index()] != locations[to.index()],
        });
        let rounds = arrows.clone().map(|arrow| arrow.round).max().unwrap_or(0);
        let all: BTreeSet<Arrow> =
            arrows.filter(|arrow| nodes <= ALL_NODES || arrow.from == 0 || arrow.to == 0).collect();
        let (whose, most) = if nodes <= ALL_NODES { ("all nodes", usize::MAX) } else { ("node 0", ARROWS) };
        let shown: Vec<Arrow> = all.iter().copied().filter(|arrow| arrow.round <= ROUNDS).take(most).collect();
        let mut caption = format!("Messages of {whose} in {}", counted(rounds as usize, "round"));
        if shown.len() < all.len() {
            caption += &format!("; the first {} of {}", shown.len(), all.len());
        }
        if shown.iter().any(|arrow| arrow.crosses) {
            caption += "; marked ones leave their rack";
        }
        Drawing { caption, figure: Figure::Rounds(shown) }
    }

    pub(super) fn as_text(&self) -> String {
        let mut lines = vec![format!("{}:", self.caption)];
        match &self.figure {
            Figure::Trees { trees, inward } => {
                trees.iter().for_each(|tree| tree.write(&mut lines, "  ", "  ", if *inward { '←' } else { '→' }));
            }
            Figure::Rounds(arrows) => {
                for round in arrows.chunk_by(|a, b| a.round == b.round) {
                    let senders = round.chunk_by(|a, b| a.from == b.from).map(|sent| {
                        let receivers: Vec<String> = sent
                            .iter()
                            .map(|arrow| format!("{}{}", arrow.to, if arrow.crosses { "*" } else { "" }))
                            .collect();
                        format!(" {}→{}", sent[0].from, receivers.join(","))
                    });
                    wrap(&mut lines, format!("  round {:>2}:", round[0].round), senders);
                }
            }
        }
        lines.join("\n")
    }
}

/// Adds `line` and then `words`, which go on under its end.
fn wrap(lines: &mut Vec<String>, mut line: String, words: impl Iterator<Item = String>) {
    let indent = line.chars().count();
    for word in words {
        let used = line.chars().count();
        if used > indent && used + word.chars().count() > WIDTH {
            lines.push(std::mem::replace(&mut line, " ".repeat(indent)));
        }
        line += &word;
    }
    lines.push(line);
}

impl Branch {
    /// The nodes that are nearest to node 0, given each one's children.
    fn root(families: &HashMap<u32, Vec<u32>>, locations: &[Location]) -> Branch {
        let children = |node: u32| families.get(&node).into_iter().flatten().copied();
        let mut order = vec![0];
        // The nodes that are in another location than their parents.
        let mut entries = HashSet::<u32>::new();
        entries.extend(locations.iter().any(|other| *other != locations[0]).then_some(0));
        for next in 0.. {
            let Some(&node) = order.get(next) else { break };
            order.extend(children(node));
            entries.extend(children(node).filter(|&child| locations[child as usize] != locations[node as usize]));
        }
        // From the last to the first, so that children are there before their parents.
        let (mut sizes, mut shown) = (HashMap::new(), HashMap::new());
        for (index, &node) in order.iter().enumerate().rev() {
            sizes.insert(node, 1 + children(node).map(|child| sizes[&child]).sum::<usize>());
            if index < TREE_NODES {
                let hidden = children(node).filter(|child| !shown.contains_key(child)).map(|child| sizes[&child]).sum();
                let children = children(node).filter_map(|child| shown.remove(&child)).collect();
                let location = entries.contains(&node).then(|| &locations[node as usize]);
                let location = location.map(|it| if it.is_empty() { "no location".to_owned() } else { it.to_string() });
                shown.insert(node, Branch { node, children, hidden, location });
            }
        }
        shown.remove(&0).unwrap_or(Branch { node: 0, children: Vec::new(), hidden: 0, location: None })
    }

    pub(super) fn label(&self) -> String {
        let node =
            self.location.as_ref().map_or(self.node.to_string(), |location| format!("{} [{location}]", self.node));
        if self.hidden == 0 { node } else { format!("{node} (+{})", self.hidden) }
    }

    /// A run of only children stands on one line, and so do children that have none.
    fn write(&self, lines: &mut Vec<String>, first: &str, rest: &str, arrow: char) {
        let (mut last, mut words) = (self, Vec::new());
        while let [only] = &last.children[..] {
            words.push(format!(" {arrow} {}", only.label()));
            last = only;
        }
        let ends = last.children.iter().all(|child| child.children.is_empty());
        let leaves = last.children.iter().enumerate().filter(|_| ends).map(|(index, leaf)| {
            let comma = if index + 1 < last.children.len() { "," } else { "" };
            format!("{} {}{comma}", if index == 0 { format!(" {arrow}") } else { String::new() }, leaf.label())
        });
        words.extend(leaves);
        let start = lines.len();
        wrap(lines, format!("{first}{}", self.label()), words.into_iter());
        lines[start + 1..].iter_mut().for_each(|line| line.replace_range(..rest.chars().count(), rest));
        for (index, child) in last.children.iter().enumerate().filter(|_| !ends) {
            let (twig, trunk) = if index + 1 < last.children.len() { ("├─ ", "│  ") } else { ("└─ ", "   ") };
            child.write(lines, &format!("{rest}{twig}"), &format!("{rest}{trunk}"), arrow);
        }
    }
}
