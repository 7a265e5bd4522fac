//! A drawing as SVG. Time, or depth, runs from left to right.

use std::collections::BTreeSet;

use svg::{
    Document, Node,
    node::element::{Circle, Definitions, Group, Line, Marker, Path, Rectangle, Text, Title},
};

use super::drawing::{Arrow, Branch, Drawing, Figure};

const INK: &str = "#1f2933";
const FAINT: &str = "#d9dee3";
const ARROW: &str = "#5b7a99";
/// For node 0 and what it sends.
const ACCENT: &str = "#c2410c";
const MARGIN: f64 = 24.0;
/// Where the figure begins, under the two lines of its heading.
const TOP: f64 = 96.0;
const ROW: f64 = 34.0;
const COLUMN: f64 = 84.0;
/// The radius of a tree's node.
const RADIUS: f64 = 15.0;
/// About the width of a letter of the heading.
const LETTER: f64 = 8.6;

type Point = (f64, f64);

/// A figure so far, and its far corner.
struct Canvas {
    group: Group,
    corner: Point,
}

pub(super) fn render(title: &str, drawing: &Drawing) -> Document {
    let heading = title.len().max(drawing.caption.len()) as f64 * LETTER;
    let mut canvas = Canvas { group: Group::new(), corner: (MARGIN + heading, TOP) };
    canvas.group.append(text(title, (MARGIN, 26.0), "start").set("font-size", 15).set("font-weight", "bold"));
    canvas.group.append(text(&drawing.caption, (MARGIN, 48.0), "start").set("font-size", 13));
    match &drawing.figure {
        Figure::Trees { trees, inward } => {
            let mut y = TOP;
            for tree in trees {
                canvas.branch(tree, MARGIN + RADIUS, &mut y, *inward);
                y += ROW / 2.0;
            }
        }
        Figure::Rounds(arrows) => canvas.rounds(arrows),
    }
    let (width, height) = ((canvas.corner.0 + MARGIN).ceil(), (canvas.corner.1 + MARGIN).ceil());
    let document = Document::new().set("viewBox", (0.0, 0.0, width, height)).set("width", width).set("height", height);
    (document.set("font-family", "sans-serif").set("font-size", 11).set("fill", INK).add(Title::new(title)))
        .add(Definitions::new().add(head(ARROW)).add(head(ACCENT)))
        .add(Rectangle::new().set("width", width).set("height", height).set("fill", "white"))
        .add(canvas.group)
}

/// Its middle is at the height of the point.
fn text(content: &str, (x, y): Point, anchor: &str) -> Text {
    Text::new(content).set("x", x).set("y", y + 4.0).set("text-anchor", anchor)
}

fn line(from: Point, to: Point, colour: &str) -> Line {
    let short = |length: f64| (length * 10.0).round() / 10.0;
    let line = Line::new().set("x1", short(from.0)).set("y1", short(from.1));
    line.set("x2", short(to.0)).set("y2", short(to.1)).set("stroke", colour)
}

/// One that `crosses` to another rack is dashed.
fn arrow(from: Point, to: Point, colour: &str, crosses: bool) -> Line {
    let arrow = line(from, to, colour).set("marker-end", format!("url(#head{})", &colour[1..]));
    if crosses { arrow.set("stroke-dasharray", "5 3") } else { arrow }
}

fn head(colour: &str) -> Marker {
    let marker = Marker::new().set("id", format!("head{}", &colour[1..])).set("orient", "auto");
    let marker = marker.set("markerWidth", 7).set("markerHeight", 6).set("refX", 7).set("refY", 3);
    marker.add(Path::new().set("d", "M0 0L7 3L0 6z").set("fill", colour))
}

impl Canvas {
    /// Draws a branch whose leaves take the rows from `next` on, and returns the height of its node.
    fn branch(&mut self, branch: &Branch, x: f64, next: &mut f64, inward: bool) -> f64 {
        let heights: Vec<f64> =
            branch.children.iter().map(|child| self.branch(child, x + COLUMN, next, inward)).collect();
        let y = match heights[..] {
            [] => std::mem::replace(next, *next + ROW),
            [only] => only,
            [first, .., last] => (first + last) / 2.0,
        };
        for (child, crosses) in heights.into_iter().zip(branch.children.iter().map(|child| child.location.is_some())) {
            let (near, far) = ((x + RADIUS, y), (x + COLUMN - RADIUS, child));
            self.group.append(if inward { arrow(far, near, ARROW, crosses) } else { arrow(near, far, ARROW, crosses) });
        }
        let circle = Circle::new().set("cx", x).set("cy", y).set("r", RADIUS).set("fill", "white");
        self.group.append(circle.set("stroke", if branch.node == 0 { ACCENT } else { INK }));
        self.group.append(text(&branch.node.to_string(), (x, y), "middle").set("font-size", 10));
        if let Some(location) = &branch.location {
            self.group.append(text(location, (x + RADIUS, y + RADIUS), "start").set("font-size", 9));
        }
        if branch.hidden > 0 {
            let beside = if branch.children.is_empty() { y } else { y - RADIUS };
            self.group.append(text(&format!("+{} more", branch.hidden), (x + RADIUS + 4.0, beside), "start"));
        }
        self.corner = (self.corner.0.max(x + COLUMN), self.corner.1.max(y + RADIUS));
        y
    }

    fn rounds(&mut self, arrows: &[Arrow]) {
        let nodes = Vec::from_iter(BTreeSet::from_iter(arrows.iter().flat_map(|arrow| [arrow.from, arrow.to])));
        let rounds = arrows.last().map_or(0, |arrow| arrow.round);
        let column = COLUMN.max(6.0 * COLUMN / f64::from(rounds.max(2)));
        let x = |rounds_done: u32| MARGIN + COLUMN + f64::from(rounds_done) * column;
        let y = |node: u32| TOP + nodes.partition_point(|&other| other < node) as f64 * ROW;
        let corner = (x(rounds), nodes.last().map_or(TOP, |&node| y(node)));
        for &node in &nodes {
            self.group.append(text(&format!("node {node}"), (x(0) - 10.0, y(node)), "end"));
            self.group.append(line((x(0), y(node)), (corner.0, y(node)), FAINT));
        }
        for round in 1..=rounds {
            self.group.append(text(&format!("round {round}"), (x(round) - column / 2.0, TOP - 18.0), "middle"));
            self.group.append(line((x(round), TOP), (x(round), corner.1), FAINT));
        }
        // Node 0's come last, so that they lie on top.
        for &Arrow { round, from, to, crosses } in arrows.iter().rev() {
            let colour = if from == 0 { ACCENT } else { ARROW };
            self.group.append(arrow((x(round - 1) + 4.0, y(from)), (x(round) - 4.0, y(to)), colour, crosses));
        }
        self.corner = (self.corner.0.max(corner.0), corner.1);
    }
}
