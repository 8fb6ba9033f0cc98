//! Measures the parts of an .xlsx or .ods file, which is a ZIP archive of XML.

use std::io::{BufRead, BufReader, Cursor, Read};

use zip::ZipArchive;

use super::{WorkbookLimits, WorkbookResult, create_limit_error, ods};

/// The XML parser holds one tag and the text after it in memory. A cell has 32,767 characters.
const MAX_TAG_DISTANCE_BYTES: usize = 1 << 20;
/// For the styles, the list of sheets and the relationships, where a tag can take a kilobyte of
/// memory.
const MAX_METADATA_TAG_COUNT: u64 = 300_000;

pub(in crate::table) enum ArchiveKind {
    Xlsx {
        /// Whether it asks the spreadsheet to recalculate every formula.
        recalculates_on_load: bool,
    },
    Ods {
        /// For each sheet, the zero-based row and column of each formula that has no result.
        uncached_formulas: Vec<Vec<(u32, u32)>>,
    },
}

pub(in crate::table) fn check_archive(
    bytes: &[u8],
    limits: &WorkbookLimits,
) -> WorkbookResult<ArchiveKind> {
    let mut archive = ZipArchive::new(Cursor::new(bytes))?;
    let stated_bytes = archive.decompressed_size().unwrap_or_default();
    limits.check_unpacked_bytes(stated_bytes.try_into().unwrap_or(u64::MAX))?;

    // The stated sizes may be false, so unpack each part too.
    let mut unpacked_bytes = 0;
    let mut workbook_index = None;
    for index in 0..archive.len() {
        let part = archive.by_index(index)?;
        let name = part.name()?.to_lowercase();
        let is_metadata =
            ["styles.xml", "workbook.xml", ".rels"].iter().any(|end| name.ends_with(end));
        let max_tag_count = if name.ends_with("sharedstrings.xml") {
            limits.max_cell_count * 2
        } else if is_metadata {
            MAX_METADATA_TAG_COUNT
        } else {
            u64::MAX
        };
        if name.ends_with("workbook.xml") {
            workbook_index = Some(index);
        }
        let mut part = BufReader::with_capacity(64 << 10, part);
        let mut tag_count = 0;
        let mut tag_distance = 0;
        while let buffer @ [_, ..] = part.fill_buf()? {
            let length = buffer.len();
            unpacked_bytes += length as u64;
            limits.check_unpacked_bytes(unpacked_bytes)?;
            tag_count += memchr::memchr_iter(b'<', buffer).count() as u64;
            tag_distance = memchr::memrchr(b'<', buffer)
                .map_or(tag_distance + length, |offset| length - offset);
            if tag_count > max_tag_count {
                return Err(
                    create_limit_error(format_args!("{max_tag_count} tags in {name}")).into()
                );
            }
            if tag_distance > MAX_TAG_DISTANCE_BYTES && (is_metadata || name.ends_with(".xml")) {
                return Err(
                    create_limit_error(format_args!("1 MiB between two tags of {name}")).into()
                );
            }
            part.consume(length);
        }
    }

    if let Ok(content) = archive.by_name("content.xml") {
        let uncached_formulas = ods::check_content(BufReader::new(content), limits)?;
        return Ok(ArchiveKind::Ods { uncached_formulas });
    }
    let mut xml = Vec::new();
    let part = archive.by_index(workbook_index.ok_or("it has no workbook.xml")?)?;
    part.take(MAX_TAG_DISTANCE_BYTES as u64).read_to_end(&mut xml)?;
    let recalculates_on_load = memchr::memmem::find(&xml, b"fullCalcOnLoad=\"1\"").is_some();
    Ok(ArchiveKind::Xlsx { recalculates_on_load })
}
