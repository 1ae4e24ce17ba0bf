-- How far each rank's clock is ahead of the first rank's. Subtract it from the rank's stored times.
-- It is 0 if it cannot be told from that, and NULL if no collectives tie the two clocks.
CREATE VIEW clock_offsets AS
SELECT rank, offset_ns, error_ns, matches FROM clock_fits
