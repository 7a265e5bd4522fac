mod records;
mod table;
