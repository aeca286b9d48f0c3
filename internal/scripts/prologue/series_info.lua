-- Replaces the stored names in reply, which is that of TS.INFO, with client names.
local function restore_name(stored)
  if type(stored) ~= 'string' then return stored end
  $STRIP_DATABASE_PREFIX
  return prefix and string.sub(stored, #prefix + 1) or select(3, find_rule(stored, true)) or stored
end

local function restore_field(field, value)
  field = type(field) == 'table' and field.ok or field
  if field == 'sourceKey' or field == 'keySelfName' then return restore_name(value) end
  if field ~= 'rules' then return value end
  for _, rule in ipairs(value) do rule[1] = restore_name(rule[1]) end
  if not value.map then return value end
  local restored = {}
  for stored, rule in pairs(value.map) do restored[restore_name(stored)] = rule end
  return {map = restored}
end

for i = 2, #reply, 2 do reply[i] = restore_field(reply[i - 1], reply[i]) end
for field, value in pairs(reply.map or {}) do reply.map[field] = restore_field(field, value) end
