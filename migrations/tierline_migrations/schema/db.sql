-- What several features share.

CREATE OR REPLACE FUNCTION tierline.refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '% is append-only; add a row instead of changing one', TG_TABLE_NAME;
END $$;

CREATE OR REPLACE FUNCTION tierline.timezone() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT timezone FROM tierline.settings);
END $$;

CREATE OR REPLACE FUNCTION tierline.today() RETURNS date LANGUAGE sql STABLE AS $$
    SELECT (now() AT TIME ZONE tierline.timezone())::date
$$;

CREATE OR REPLACE FUNCTION tierline.elapsed_ms(since timestamptz, until timestamptz)
RETURNS double precision LANGUAGE sql IMMUTABLE AS $$
    SELECT greatest(extract(epoch FROM until - since) * 1000, 0)::double precision
$$;
