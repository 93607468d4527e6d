-- Each patient's share of tiles in each HPC of one fold's atlas, and its centred log-ratio.
WITH counts AS (
    SELECT cohort, resolution, patient_id, hpc, count(*) AS n
    FROM tile_hpcs JOIN slides USING (cohort, slide_id)
    GROUP BY ALL
),
patients AS (
    SELECT cohort, resolution, patient_id, sum(n) AS total, count(*) AS hpcs_present
    FROM counts
    GROUP BY ALL
    HAVING total >= $min_tiles
),
hpcs AS (
    SELECT resolution, hpc, count(*) OVER (PARTITION BY resolution) AS k FROM atlas
),
shares AS (
    SELECT
        cohort, resolution, patient_id, hpc,
        coalesce(n, 0)::BIGINT AS n_tiles,
        n_tiles / total AS fraction,
        -- A zero becomes less than one tile's share, and the other shares shrink to make room.
        least(1 / (k * k), 0.5::DOUBLE / total) AS stand_in,
        ln(if(n_tiles = 0, stand_in, fraction * (1 - (k - hpcs_present) * stand_in))) AS log_share
    FROM patients
    JOIN hpcs USING (resolution)
    LEFT JOIN counts USING (cohort, resolution, patient_id, hpc)
),
centres AS (
    -- A sum in a fixed order has the same last bit on any number of threads.
    SELECT cohort, resolution, patient_id, list_avg(list(log_share ORDER BY hpc)) AS centre
    FROM shares
    GROUP BY ALL
)
SELECT cohort, resolution, patient_id, hpc, n_tiles, fraction, log_share - centre AS clr
FROM shares JOIN centres USING (cohort, resolution, patient_id)
