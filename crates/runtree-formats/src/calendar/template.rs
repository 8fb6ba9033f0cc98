//! Builds an empty calendar workbook for the user to fill in.

use rust_xlsxwriter::{
    DataValidation, DataValidationRule, ExcelDateTime, Format, FormatBorder, Workbook, XlsxError,
};

/// Returns an .xlsx workbook with the columns Date and Name. The first accepts only dates.
pub fn build_template() -> Vec<u8> {
    write_workbook().expect("the template's cells and formats are valid constants")
}

fn write_workbook() -> Result<Vec<u8>, XlsxError> {
    let heading_format = Format::new().set_bold().set_border_bottom(FormatBorder::Thin);
    let date_validation = DataValidation::new()
        .allow_date(DataValidationRule::GreaterThanOrEqualTo(ExcelDateTime::from_ymd(1910, 1, 1)?))
        .set_input_message("One non-working day in each row, such as 2027-12-25.")?
        .set_error_message("This column accepts only dates, such as 2027-12-25.")?;
    let mut workbook = Workbook::new();
    workbook
        .add_worksheet()
        .set_name("Non-working days")?
        .set_column_format(0, &Format::new().set_num_format("yyyy-mm-dd"))?
        .set_column_width(0, 14)?
        .set_column_width(1, 40)?
        .write_row_with_format(0, 0, ["Date", "Name"], &heading_format)?
        .set_freeze_panes(1, 0)?
        .add_data_validation(1, 0, 10_000, 0, &date_validation)?;
    workbook.save_to_buffer()
}
