-- Redefines run of mapped_publish.lua. Without key rules nothing subscribes to the relay channels, so SPUBLISH in an emulated
-- database has the limits that it has in database 0.
local run_relayed = run
local function run(...)
  local name = ...
  if rules == '' and type(name) == 'string' and string.lower(name) == 'spublish' then return redis.pcall(...) end
  return run_relayed(...)
end
