//! Helpers that build workbooks, including ones that no spreadsheet library would write.

use std::io::{Cursor, Read, Write};

use rust_xlsxwriter::{Workbook, Worksheet};
use zip::{ZipArchive, ZipWriter, write::SimpleFileOptions};

pub fn get_first_sheet(workbook: &mut Workbook) -> &mut Worksheet {
    workbook.worksheet_from_index(0).unwrap()
}

pub fn build_zip(parts: impl IntoIterator<Item = (String, String)>) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, text) in parts {
        archive.start_file(name, SimpleFileOptions::default()).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

pub fn build_ods(rows_xml: &str) -> Vec<u8> {
    let content = format!(
        r#"<office:document-content><office:body><office:spreadsheet><table:table table:name="S">{rows_xml}</table:table></office:spreadsheet></office:body></office:document-content>"#
    );
    let parts = [
        ("mimetype", "application/vnd.oasis.opendocument.spreadsheet"),
        ("META-INF/manifest.xml", "<manifest:manifest></manifest:manifest>"),
        ("content.xml", &content),
    ];
    build_zip(parts.map(|(name, text)| (name.into(), text.into())))
}

/// An .xlsx file with one sheet, whose shared string 0 has 32,000 characters.
pub fn build_xlsx_from_xml(rows_xml: &str) -> Vec<u8> {
    let mut workbook = Workbook::new();
    workbook.add_worksheet().write(0, 0, "x".repeat(32_000)).unwrap();
    let mut archive = ZipArchive::new(Cursor::new(workbook.save_to_buffer().unwrap())).unwrap();
    build_zip((0..archive.len()).map(|index| {
        let mut part = archive.by_index(index).unwrap();
        let name = part.name().unwrap().to_string();
        let mut text = String::new();
        part.read_to_string(&mut text).unwrap();
        if name.ends_with("sheet1.xml") {
            text = format!("<worksheet><sheetData>{rows_xml}</sheetData></worksheet>");
        }
        (name, text.replace(r#" fullCalcOnLoad="1""#, ""))
    }))
}

fn encode_record(record_type: u16, data: &[u8]) -> Vec<u8> {
    [&record_type.to_le_bytes(), &(data.len() as u16).to_le_bytes(), data].concat()
}

/// An .xls file. Each cell is a zero-based row and column, and an index into the ASCII `strings`.
/// All `sheet_count` sheets refer to the same cells.
pub fn build_xls(
    strings: &[&str],
    cells: impl IntoIterator<Item = (u16, u16, u32)>,
    sheet_count: u8,
) -> Vec<u8> {
    let encode_bof = |kind: u8| encode_record(0x0809, &[&[0, 6, kind, 0][..], &[0; 12]].concat());
    let eof = encode_record(0x000A, &[]);
    let mut shared_strings = encode_record(0x00FC, &[0; 8]);
    for string in strings {
        // Each string begins a Continue record, and a long one continues in further records.
        let mut prefix = [&(string.len() as u16).to_le_bytes()[..], &[0]].concat();
        for chunk in string.as_bytes().chunks(8_000) {
            shared_strings.extend(encode_record(0x003C, &[&prefix, chunk].concat()));
            prefix = vec![0];
        }
    }
    let mut stream = encode_bof(0x05);
    let sheet_offset =
        (stream.len() + 13 * usize::from(sheet_count) + shared_strings.len() + eof.len()) as u32;
    for index in 0..sheet_count {
        stream.extend(encode_record(
            0x0085,
            &[&sheet_offset.to_le_bytes()[..], &[0, 0, 1, 0, b'A' + index]].concat(),
        ));
    }
    stream.extend([shared_strings, eof.clone(), encode_bof(0x10)].concat());
    for (row, column, index) in cells {
        let data = [&row.to_le_bytes()[..], &column.to_le_bytes(), &[0, 0], &index.to_le_bytes()];
        stream.extend(encode_record(0x00FD, &data.concat()));
    }
    stream.extend(eof);
    let mut file = cfb::CompoundFile::create(Cursor::new(Vec::new())).unwrap();
    file.create_stream("Workbook").unwrap().write_all(&stream).unwrap();
    file.flush().unwrap();
    file.into_inner().into_inner()
}
