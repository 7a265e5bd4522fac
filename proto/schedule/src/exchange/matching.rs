//! A matrix padded until all its rows and columns have one sum, and a matching in it.
//!
//! Such a matrix always has a perfect matching, and taking the same amount from each of its cells leaves
//! another (Birkhoff and von Neumann). The caller steers which matching is found by opening cells.

use rustc_hash::FxHashMap;

use super::matrix::Message;

const NONE: usize = usize::MAX;

/// A pair of ports with a message, padding, or both.
pub(super) struct Cell {
    row: u32,
    column: u32,
    /// What is unsent of its message.
    pub(super) length: u64,
    /// What is left of its message's amount and its padding together.
    pub(super) left: u128,
}

/// The cells of one row in 64 neighbouring columns. A search so takes few looks at a dense row, and a
/// sparse row takes little memory.
struct Word {
    /// The first of the columns, over 64.
    index: usize,
    first_cell: usize,
    present: u64,
    open: u64,
}

impl Word {
    /// The column and the cell at the lowest of `bits`.
    fn lowest(&self, bits: u64) -> (usize, usize) {
        let bit = bits.trailing_zeros();
        (self.index * 64 + bit as usize, self.first_cell + (self.present & ((1 << bit) - 1)).count_ones() as usize)
    }
}

pub(super) struct Matching {
    /// By row and then by column. All are closed at first.
    pub(super) cells: Vec<Cell>,
    /// The sum of each row and column at first.
    pub(super) load: u128,
    senders: Vec<u32>,
    receivers: Vec<u32>,
    words: Vec<Word>,
    /// Where each row starts in `words`, and where the last ends.
    starts: Vec<usize>,
    cell_of_row: Vec<usize>,
    row_of_column: Vec<usize>,
    free_rows: Vec<usize>,
    free_columns: Vec<u64>,
    /// The columns that a search has seen, the rows that it has reached, and the cell that led to each.
    seen: Vec<u64>,
    queue: Vec<usize>,
    reached_by: Vec<usize>,
}

impl Matching {
    /// Takes messages that are sorted by sender and receiver, each of which counts as `amount`.
    pub(super) fn new(messages: &[Message], amount: impl Fn(u64) -> u64) -> Matching {
        let mut columns: FxHashMap<u32, u32> = FxHashMap::default();
        messages.iter().for_each(|message| _ = columns.insert(message.to, 0));
        let mut receivers: Vec<u32> = columns.keys().copied().collect();
        receivers.sort_unstable();
        columns.extend(receivers.iter().enumerate().map(|(column, &to)| (to, column as u32)));

        let (mut senders, mut cells) = (Vec::new(), Vec::with_capacity(messages.len()));
        for &Message { from, to, length } in messages {
            if senders.last() != Some(&from) {
                senders.push(from);
            }
            let row = (senders.len() - 1) as u32;
            cells.push(Cell { row, column: columns[&to], length, left: amount(length).into() });
        }
        let size = senders.len().max(receivers.len());
        let load = pad(&mut cells, size);

        let (mut words, mut starts) = (Vec::<Word>::new(), Vec::with_capacity(size + 1));
        for (number, cell) in cells.iter().enumerate() {
            let (index, bit) = (cell.column as usize / 64, 1 << (cell.column % 64));
            let starts_row = starts.len() == cell.row as usize;
            if starts_row {
                starts.push(words.len());
            }
            match words.last_mut() {
                Some(word) if !starts_row && word.index == index => word.present |= bit,
                _ => words.push(Word { index, first_cell: number, present: bit, open: 0 }),
            }
        }
        starts.push(words.len());
        Matching {
            cells,
            load,
            senders,
            receivers,
            words,
            starts,
            cell_of_row: vec![NONE; size],
            row_of_column: vec![NONE; size],
            free_rows: (0..size).rev().collect(),
            free_columns: vec![u64::MAX; size.div_ceil(64)],
            seen: vec![0; size.div_ceil(64)],
            queue: Vec::new(),
            reached_by: vec![NONE; size],
        }
    }

    /// The number of rows, and of columns.
    pub(super) fn size(&self) -> usize {
        self.cell_of_row.len()
    }

    /// The cell that a matched row is matched through.
    pub(super) fn cell_of(&self, row: usize) -> usize {
        self.cell_of_row[row]
    }

    /// Takes up to `most` of a cell's message.
    pub(super) fn take(&mut self, cell: usize, most: u64) -> Option<Message> {
        let cell = &mut self.cells[cell];
        let length = cell.length.min(most);
        cell.length -= length;
        (length > 0).then(|| Message {
            from: self.senders[cell.row as usize],
            to: self.receivers[cell.column as usize],
            length,
        })
    }

    fn word_of(&mut self, cell: usize) -> (&mut Word, u64) {
        let Cell { row, column, .. } = self.cells[cell];
        let words = &mut self.words[self.starts[row as usize]..self.starts[row as usize + 1]];
        let place = words.partition_point(|word| word.index < column as usize / 64);
        (&mut words[place], 1 << (column % 64))
    }

    /// Lets the matching use a cell.
    pub(super) fn open(&mut self, cell: usize) {
        let (word, bit) = self.word_of(cell);
        word.open |= bit;
    }

    /// Takes a matched cell out of the matching, until it is opened again.
    pub(super) fn close(&mut self, cell: usize) {
        let (word, bit) = self.word_of(cell);
        word.open &= !bit;
        let (row, column) = (self.cells[cell].row as usize, self.cells[cell].column as usize);
        self.cell_of_row[row] = NONE;
        self.free_rows.push(row);
        self.free_columns[column / 64] |= bit;
    }

    /// Matches every row, or returns false if the open cells are too few for that.
    pub(super) fn complete(&mut self) -> bool {
        while let Some(&row) = self.free_rows.last() {
            let Some(end) = self.free_cell(row).or_else(|| self.search(row)) else { return false };
            self.flip(row, end);
            self.free_rows.pop();
        }
        true
    }

    /// An open cell of this row in a free column.
    fn free_cell(&self, row: usize) -> Option<usize> {
        self.words[self.starts[row]..self.starts[row + 1]].iter().find_map(|word| {
            let bits = word.open & self.free_columns[word.index];
            (bits != 0).then(|| word.lowest(bits).1)
        })
    }

    /// The last cell of a shortest augmenting path from a row that has no free cell.
    fn search(&mut self, root: usize) -> Option<usize> {
        self.seen.fill(0);
        self.queue.clear();
        self.queue.push(root);
        let mut next = 0;
        while let Some(&row) = self.queue.get(next) {
            next += 1;
            for word in &self.words[self.starts[row]..self.starts[row + 1]] {
                let mut bits = word.open & !self.seen[word.index];
                self.seen[word.index] |= bits;
                while bits != 0 {
                    let (column, cell) = word.lowest(bits);
                    bits &= bits - 1;
                    let rival = self.row_of_column[column];
                    self.reached_by[rival] = cell;
                    if let Some(end) = self.free_cell(rival) {
                        return Some(end);
                    }
                    self.queue.push(rival);
                }
            }
        }
        None
    }

    /// Moves each row on the path that ends in `cell` to its new column.
    fn flip(&mut self, root: usize, mut cell: usize) {
        loop {
            let (row, column) = (self.cells[cell].row as usize, self.cells[cell].column as usize);
            self.free_columns[column / 64] &= !(1 << (column % 64));
            (self.cell_of_row[row], self.row_of_column[column]) = (cell, row);
            if row == root {
                return;
            }
            cell = self.reached_by[row];
        }
    }
}

/// Raises all rows and columns to the largest sum, which it returns, with fewer than `2 * size` more cells.
fn pad(cells: &mut Vec<Cell>, size: usize) -> u128 {
    let (mut rows, mut columns) = (vec![0; size], vec![0; size]);
    for cell in cells.iter() {
        rows[cell.row as usize] += cell.left;
        columns[cell.column as usize] += cell.left;
    }
    let load = rows.iter().chain(&columns).copied().max().unwrap_or(0);
    let (mut row, mut column) = (0, 0);
    while row < size && column < size {
        let left = load - rows[row].max(columns[column]);
        if left > 0 {
            cells.push(Cell { row: row as u32, column: column as u32, length: 0, left });
        }
        rows[row] += left;
        columns[column] += left;
        if rows[row] == load { row += 1 } else { column += 1 }
    }
    // The stable sort merges the two sorted runs, and keeps a message before its padding.
    cells.sort_by_key(|cell| (cell.row, cell.column));
    cells.dedup_by(|next, kept| {
        let same = (next.row, next.column) == (kept.row, kept.column);
        if same {
            kept.left += next.left;
        }
        same
    });
    load
}
