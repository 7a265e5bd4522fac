//! Stands in for cargo's artifact dependencies, which are not stable yet.
//!
//! One run of the compiler writes a dependency's rlib and its shared library side by side, and cargo names the rlib on
//! the dependent's command line. So the library has the dependent's target, profile and flags, and nothing is built
//! twice, as it would be by a build script that ran cargo again.

use std::{env, fs, path::Path};

use proc_macro::TokenStream;

/// The bytes of `muster-embedded`'s shared library. There are none in a run that only checks or documents.
#[proc_macro]
pub fn include_library(_: TokenStream) -> TokenStream {
    let arguments = env::args_os().filter_map(|argument| argument.into_string().ok());
    // Cargo moves a long command line into a file.
    let expand = |argument: String| {
        argument.strip_prefix('@').and_then(|file| fs::read_to_string(file).ok()).unwrap_or(argument)
    };
    let arguments = arguments.map(expand).collect::<Vec<_>>().join("\n");
    let makes_code = arguments.lines().any(|argument| argument.starts_with("--emit=") && argument.contains("link"));
    let code = match arguments.lines().find_map(|argument| argument.strip_prefix("muster_embedded=")) {
        _ if !makes_code => "&[]".to_owned(),
        Some(rlib) => {
            let library = env::current_dir().unwrap_or_default().join(Path::new(rlib).with_extension("so"));
            format!("include_bytes!({:?})", library.to_string_lossy())
        }
        None => r#"compile_error!("this crate must depend on muster-embedded")"#.to_owned(),
    };
    code.parse().expect("each of these is an expression")
}
