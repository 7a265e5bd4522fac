use muster_api::Kind;
use muster_schedule::profile::{Costs, MAX_BYTES, Profile};

use super::VERSION_1;

fn read(text: &str) -> Profile {
    text.parse().unwrap()
}

#[track_caller]
fn edited(from: &str, to: &str) -> String {
    assert!(VERSION_1.contains(from));
    VERSION_1.replacen(from, to, 1)
}

#[test]
fn version_1_is_read_and_written_again() {
    let profile = read(VERSION_1);
    assert_eq!(profile.costs, Costs { latency_us: Some(40.0), gap_us: Some(4.5), bandwidth_mb_per_s: Some(1170.0) });
    let last = profile.tuned.last().unwrap();
    assert_eq!((profile.tuned.len(), last.kind, last.nodes, last.ranks), (6, Kind::Scan, 8, 32));
    assert_eq!((last.rules[0].up_to, last.rules[0].algorithm.unwrap().name), (1 << 20, "chain"));
    assert_eq!(profile.to_string(), VERSION_1);
    assert_eq!(read(&Profile::default().to_string()), Profile::default());
}

#[test]
fn a_file_as_people_and_windows_write_it_is_the_same_profile() {
    for text in [
        format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n")),
        VERSION_1.trim_end().replace("    ", "\t"),
        edited("latency-us = 40.0", "latency-us=40   # by hand"),
        edited("16777216", "16_777_216"),
        edited("\"mesh_direct_direct\"", "'Mesh-Direct-Direct'"),
        edited("reduce_scatter", "reduce-scatter"),
        VERSION_1.to_uppercase(),
        edited("latency-us = 40.0", "Latency_US = ' 40 ' # \u{fffd}s"),
        edited("version = 1", "version = \"1\""),
        edited("nodes = 8\nranks = 32", "nodes = \"8\"\nranks = '32'"),
        edited("16777216", "\"16 mib\""),
        edited("ranks = 16\n", "gather = []\n"),
    ] {
        assert_eq!(read(&text), read(VERSION_1), "{text}");
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_as_cut_short() {
    for length in 0..VERSION_1.trim_end().len() {
        let refusal = VERSION_1[..length].parse::<Profile>().unwrap_err().to_string();
        assert!(refusal.contains("cut short"), "{length}: {refusal}");
    }
}

#[test]
fn a_refusal_gives_the_reason_and_the_line() {
    for (text, reason) in [
        (edited("version = 1", "version = 3\nnovelty = true"), "version 3, which is newer"),
        (edited("version = 1", "version = 0"), "no version 0"),
        (edited("version = 1", "version = \"one\""), "line 3: "),
        (edited("gap-us", "gap"), "line 7: unknown field `gap`"),
        (edited("4.5", "-4.5"), "gap"),
        (edited("40.0", "nan"), "latency"),
        (edited("1170.0", "0"), "bandwidth"),
        (edited("nodes = 8", "nodes = 33"), "line 31: nodes = 33 and ranks = 32"),
        (edited("nodes = 8", "nodes = 0"), "needs 2 nodes"),
        (edited("nodes = 8\nranks = 32", "nodes = 16"), "allreduce on 16 nodes of 16 ranks in all has rules already"),
        (edited("\"alpha\"", "\"ring\""), "line 18: broadcast has no \"ring\"; use one of: "),
        (edited("190000", "3000"), "line 18: the rule before this one covers it"),
        (edited("190000", "-1"), "line 18: "),
        (edited("3000", "0.5"), "line 17: \"0.5\" is not a whole number of bytes"),
        (edited("us = 40", "us =\u{a0}40"), "line 6: TOML has no use for '\\u{a0}' (U+00A0)"),
        (edited("\"alpha\" ", "\"alpha\"\u{a0}"), "(U+00A0)"),
        (edited("alpha", "\u{fffd}lpha"), "line 18: it has a byte that is not UTF-8"),
        (edited("gap-us", "latency_us"), "\"latency-us\" is given twice"),
        (edited("scan", "gatherv"), "unknown field `gatherv`"),
        (edited("[costs]", "\0\0\0\0"), "line 5: "),
        (format!("{VERSION_1}#{}", " ".repeat(MAX_BYTES)), "longer than the 256 KiB"),
        (format!("version = {}", "[".repeat(100_000)), "line 1: "),
    ] {
        let refusal = text.parse::<Profile>().unwrap_err().to_string();
        assert!(refusal.contains(reason), "{refusal:?} does not say {reason:?}");
    }
}
