//! Lists the files from which `muster mpi` builds the preload, for the command to carry.

use std::{env, error::Error, fs, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let mut files = Vec::new();
    for path in ["../mpi/src", "../mpi/flags", "../mpi/exports.map", "../c/include/muster.h"] {
        println!("cargo::rerun-if-changed={path}");
        match fs::read_dir(path) {
            Ok(entries) => {
                files.extend(entries.flatten().map(|entry| format!("{path}/{}", entry.file_name().display())))
            }
            Err(_) => files.push(path.to_owned()),
        }
    }
    // Editors leave hidden files.
    files.retain(|path| !path.contains("/."));
    files.sort();
    let entry = |path: &String| {
        let name = path.rsplit('/').next().unwrap_or(path);
        format!("({name:?}, include_bytes!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/\", {path:?}))),\n")
    };
    let entries: String = files.iter().map(entry).collect();
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("preload_files.rs"), format!("&[\n{entries}]"))?)
}
