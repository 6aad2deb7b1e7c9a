-- AT TIME ZONE takes a name that is also an abbreviation for a fixed offset. These four are zones
-- with summer time, and the tz database links each to a city.
CREATE FUNCTION tierline.unabbreviated(p_zone text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE upper(p_zone) WHEN 'CET' THEN 'Europe/Brussels' WHEN 'MET' THEN 'Europe/Brussels'
                WHEN 'EET' THEN 'Europe/Athens' WHEN 'WET' THEN 'Europe/Lisbon' ELSE p_zone END
$$;

-- Null if this server has no such zone.
CREATE FUNCTION tierline.local_times(p_zone text, p_moments timestamptz[])
RETURNS timestamp[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT unnest(p_moments) AT TIME ZONE p_zone);
EXCEPTION WHEN invalid_parameter_value THEN
    RETURN NULL;
END $$;

SELECT tierline.set_timezone(tierline.unabbreviated(tierline.timezone()));
